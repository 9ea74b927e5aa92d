"""What all benchmarks share: timers, memory readings, synthetic tables and the report."""
