"""Benchmarks of table lookups on the GPU and the CPU, of their memory, and of live updates."""
