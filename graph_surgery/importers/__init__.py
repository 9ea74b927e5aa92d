"""Reads models and tables from other frameworks' files."""
