"""From a case or a file to tensors: the generator, presets, checkpoints and adapters."""
