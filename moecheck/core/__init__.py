"""The vocabulary that all other parts share: cases, problems, formats, activations, contracts and targets."""
