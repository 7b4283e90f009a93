"""A Lightning module for tests. As a script, it learns one task in each kind of worker process."""

import sys

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from camels_ext.integrations.lightning import CamelsCallback
from camels_ext.rehearsal import Rehearsal


class Model(lightning.LightningModule):
    def __init__(self, observes=True):
        super().__init__()
        self.encoder, self.head = nn.Linear(6, 40), nn.Linear(40, 4)
        self.rehearsal = Rehearsal(self.encoder, F.cross_entropy, 12, head=self.head)
        self.observes, self.trained_on = observes, set()

    def training_step(self, batch):
        x, y = batch
        self.trained_on.update(map(tuple, x.tolist()))
        if self.observes:
            return self.rehearsal.observe(x, y)
        z = self.encoder(x)
        return F.cross_entropy(self.head(z), y) + self.rehearsal.loss(z)

    def configure_callbacks(self):
        return CamelsCallback(self.rehearsal)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def rows(first, count):
    """Of two classes. A row's first number is its class."""
    y = first + torch.arange(count) % 2
    return TensorDataset(torch.cat([y[:, None], torch.randn(count, 5)], dim=1), y)


def loader(first, count=32):
    return DataLoader(rows(first, count), 8)


def trainer(**options):
    return lightning.Trainer(**{"accelerator": "cpu", "barebones": True} | options)


if __name__ == "__main__":
    model = Model()
    for first, strategy in [(0, "ddp_fork"), (2, "ddp_spawn")]:
        trainer(max_epochs=1, devices=2, strategy=strategy).fit(model, loader(first))
    stored = model.rehearsal.memory.contents()
    torch.save((model.rehearsal.tasks_done, tuple(stored), model.encoder(stored.x)), sys.argv[1])
