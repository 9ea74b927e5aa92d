"""The scenes, baselines and plot behind `hotrow bench`. docs/performance.md gives the method."""
