"""Scores a file, with one row out for each row in."""

from hotrow.serving.scoring.inputs import read_inputs
from hotrow.serving.scoring.job import score_file

__all__ = ["read_inputs", "score_file"]
