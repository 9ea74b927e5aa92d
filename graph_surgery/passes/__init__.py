"""Rewrites a graph: moves its tables out, fuses lookups and lowers its precision."""
