"""Many runs at once: seeds, presets and tuning."""
