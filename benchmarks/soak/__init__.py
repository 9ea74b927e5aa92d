"""Long runs of a real server under checked traffic."""
