"""Runs and supervises a Triton process."""
