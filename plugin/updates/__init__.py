"""Live updates: the writing side of a table's log. The core follows it."""
