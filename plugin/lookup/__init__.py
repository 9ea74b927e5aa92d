"""The Python interface to the native lookup."""
