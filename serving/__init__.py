"""Runs bundles: in this process, on Triton, over files, and on deployment platforms."""
