"""Builders and references that the tests share."""
