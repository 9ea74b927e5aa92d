"""Rewrites a model so that what depends only on shared inputs runs once for each request."""
