"""Benchmarks of reading rows from Redis and RocksDB."""
