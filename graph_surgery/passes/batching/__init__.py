"""Rewrites a bundle's graph, as it is loaded, so that one run answers several requests."""
