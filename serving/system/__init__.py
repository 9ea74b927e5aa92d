"""What every part of serving needs from the machine: its GPUs and environment variables."""
