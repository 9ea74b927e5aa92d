"""Decides how each model is served, and writes Triton's model repository."""
