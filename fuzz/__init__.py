"""Searching for failing cases, shrinking them and grouping them into findings; and the planted faults."""
