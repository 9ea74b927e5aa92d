"""Analyses a graph without changing it."""
