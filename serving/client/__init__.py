"""Scoring through a server. Needs no CUDA and no framework."""
