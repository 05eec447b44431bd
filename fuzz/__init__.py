"""Running cases against a target: what they need, the process that they run in, and shrinking those that fail."""
