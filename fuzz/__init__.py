"""Running cases against a target: drawing them, the process that they run in, and shrinking those that fail."""
