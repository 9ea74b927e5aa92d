"""Benchmarks of the speed of `hotrow train` and the quality of its models."""
