"""Errors, atomic writes, progress and metrics, for every other layer."""
