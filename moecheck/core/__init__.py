"""What every other part shares: cases, problems, number formats, presets and the target protocol."""
