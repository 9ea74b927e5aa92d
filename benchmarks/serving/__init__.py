"""Benchmarks of the throughput and memory of a Triton server."""
