"""The data that the examples share: scikit-learn's digits, as five tasks of two classes."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def split_digits() -> tuple[list[TensorDataset], TensorDataset]:
    """The tasks' training sets, and a test set of all classes."""
    digits = load_digits()
    x, y = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    is_test = torch.arange(len(y)) % 4 == 0
    masks = [~is_test & (y // 2 == task) for task in range(5)]
    return [TensorDataset(x[m], y[m]) for m in masks], TensorDataset(x[is_test], y[is_test])


def make_encoder() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset) -> float:
    x, y = data.tensors
    return float((model.cpu().eval()(x).argmax(dim=1) == y).float().mean())
