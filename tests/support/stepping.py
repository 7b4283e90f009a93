"""Small runs on the digits, stopped part of the way."""

import copy

import pytest

from camels_train.experiments.methods.base import Batch
from support.trainers import make_trainer

SMALL = {"tasks": 3, "epochs": 2, "hidden_dim": 24, "latent_dim": 16, "replay_batch": 12}


class Stop(Exception):
    pass


def build(method, **settings):
    return make_trainer(**{**SMALL, "scenario": "split", "method": method, **settings})


def train(trainer, epochs):
    def stop_in_time():
        if trainer.history.epochs_done == epochs:
            raise Stop

    with pytest.raises(Stop):
        trainer.run(lambda *_: None, stop_in_time)
    return trainer


def before_the_last_task(method, **settings):
    """The trainer after two tasks, and a batch of the third."""
    trainer = build(method, **settings)
    train(trainer, 2 * trainer.settings.epochs)
    samples = trainer.scenario.tasks[2].train()
    return trainer, Batch(samples.x[:40], samples.y[:40], 2)


def next_draws(trainer, count=1):
    memory = copy.deepcopy(trainer.method.memory)
    return [memory.sample(trainer.method.options.replay_batch) for _ in range(count)]
