"""Checks that every stage gives the same scores."""
