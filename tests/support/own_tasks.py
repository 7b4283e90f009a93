"""Small tasks and an encoder, as a user would hand them in from Python."""

import torch
from torch import nn

import camels_train

FEATURES = 12


def clusters(classes, per_class=20):
    """Each class is a cloud around an axis of its own."""
    y = torch.tensor(classes).repeat_interleave(per_class)
    noise = torch.randn(len(y), FEATURES, generator=torch.Generator().manual_seed(len(y)))
    return 3 * torch.eye(FEATURES)[y] + 0.3 * noise, y


def three_tasks():
    return [clusters([0, 1]), clusters([2, 3]), clusters([4, 5])]


def encoder():
    return nn.Sequential(nn.Linear(FEATURES, 16), nn.ReLU(), nn.Linear(16, 16))


def train(data=None, **settings):
    defaults = {"model": encoder, "epochs": 2, "batch_size": 8, "lr": 0.01, "replay_batch": 6}
    return camels_train.train(three_tasks() if data is None else data, **defaults | settings)
