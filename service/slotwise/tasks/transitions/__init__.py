"""Everything that changes a stored task. Each kind of change has a file."""
