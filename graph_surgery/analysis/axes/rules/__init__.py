"""How each operator moves the row axis. An operator that has no rule here mixes rows."""
