"""One interface with three implementations, all on the same native lookup."""
