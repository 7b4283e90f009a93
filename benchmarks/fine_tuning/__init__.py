"""Fine-tuning pretrained models with `Rehearsal`'s anchor, and with its rivals."""
