"""Reading real models: one layer's expert weights, and the activations that a prompt brings to it."""
