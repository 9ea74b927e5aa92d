"""Benchmarks of converting and running whole models."""
