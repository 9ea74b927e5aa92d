"""Finds out facts about a graph without changing it."""
