"""A fuzz campaign: its settings, its workers, its folder, and what it finds."""
