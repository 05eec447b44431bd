"""A run of the checker: which cases it has, what it finds, and what it leaves on disk."""
