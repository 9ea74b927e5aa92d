"""The HPS JSON and its parameter classes."""
