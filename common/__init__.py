"""Errors, atomic writes, progress, metrics and reports, for every other layer."""
