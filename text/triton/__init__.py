"""Text models on Triton's Python backend."""
