"""Turns a framework's model into a bundle: imports it, analyses it and rewrites its graph."""
