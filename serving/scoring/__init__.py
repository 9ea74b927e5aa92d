"""Scores a file, with one row out for each row in."""
