"""Faults written after the oracle was finished, to see how it does on what it was not built against."""
