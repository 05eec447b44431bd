"""Why an output is wrong, and where. No verdict depends on it."""
