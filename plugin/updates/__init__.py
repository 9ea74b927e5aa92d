"""Live updates: reading and writing a table's log. The native core applies it to tables."""
