"""The layer with a backward pass, for training adapters on a frozen base."""
