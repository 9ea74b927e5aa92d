"""Imports PyTorch models. Every module here imports PyTorch, so callers import them lazily."""
