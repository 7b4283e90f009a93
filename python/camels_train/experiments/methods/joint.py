"""The upper bound: for each task, a fresh model learns all tasks so far at once."""

from camels_train.experiments.methods.base import Method


class Joint(Method):
    restarts = True
