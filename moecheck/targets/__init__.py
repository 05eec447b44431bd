"""Other implementations of the layer, one file each."""
