"""Serving bundles with Triton Inference Server."""
