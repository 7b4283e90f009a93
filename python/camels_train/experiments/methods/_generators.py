"""What the methods that fit a generative network after each task have in common."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from camels_ext.transfer import to_device

BATCH = 128
_RATE = 1e-3


def perceptron(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def noise(rows: int, width: int, device: torch.device) -> Tensor:
    """Drawn on the CPU, so that a seed gives the same numbers on every device."""
    return to_device(torch.randn(rows, width), device)


def random_rows(total: int, count: int, device: torch.device) -> Tensor:
    return to_device(torch.randint(total, (count,)), device)


def fit(network: nn.Module, steps: int, loss: Callable[[], Tensor]) -> None:
    optimizer = torch.optim.Adam(network.parameters(), _RATE, fused=True)
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
