"""Reads click logs, as text or Parquet, into rows of cells."""
