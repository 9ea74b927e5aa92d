"""Chains of stages, which the commands and the public API run."""
