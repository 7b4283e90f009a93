"""A closed-form head on a frozen encoder, and on one that `Adapter` lets learn."""

import copy

import torch
from torch import nn

from camels_ext.adapting import Adapter
from camels_ext.head import RidgeHead
from digits import accuracy, split_digits


def main(epochs: int = 10) -> tuple[float, float]:
    torch.manual_seed(0)
    tasks, test = split_digits()
    # It stands for a pretrained encoder that suits the data badly.
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))
    frozen = RidgeHead(16, random_features=512)
    adapter = Adapter(
        copy.deepcopy(encoder), RidgeHead(16, random_features=512), 100, epochs=epochs
    )

    for task in tasks:
        x, y = task.tensors
        frozen.update(encoder(x), y)
        frozen.solve()
        adapter.learn(x, y)
    return accuracy(nn.Sequential(encoder, frozen), test), accuracy(adapter, test)


if __name__ == "__main__":
    print("Accuracy on all tasks: {:.1%} frozen, and {:.1%} adapted".format(*main()))
