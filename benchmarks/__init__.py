"""The benchmarks behind `hotrow bench`. docs/performance.md gives the method."""
