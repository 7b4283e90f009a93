"""Plain fine-tuning: nothing is done against forgetting. The optimiser is that of --optimizer."""

from camels_train.experiments.methods.base import Method


class FineTuning(Method):
    pass
