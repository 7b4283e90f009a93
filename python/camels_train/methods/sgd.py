"""Plain fine-tuning: nothing is done against forgetting. The optimiser is that of --optimizer."""

from camels_train.methods._base import Method

METHOD = Method
