"""What runs inside the processes of Triton's Python backend."""
