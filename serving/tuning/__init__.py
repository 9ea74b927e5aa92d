"""Finds the settings with which a bundle serves the most rows within a latency budget."""
