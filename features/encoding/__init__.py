"""Gives each column a role, and encodes its cells as keys and dense values."""
