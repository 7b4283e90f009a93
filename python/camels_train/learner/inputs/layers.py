"""Giving the head some of an encoder's earlier layers, beside its embedding.

Those cost nothing to compute, and they keep what the last layer has learned to ignore: the very
words of a text, or an image's colours and textures.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def evenly_spaced(count: int, shares: Sequence[float]) -> list[int]:
    """The places at those shares of the depth, among ``count`` outputs. The last is left out."""
    return sorted({round(share * (count - 1)) for share in shares} - {count - 1, -1})


def joined(earlier: Sequence[Tensor], z: Tensor, weight: float = 1.0) -> Tensor:
    """Each earlier layer has ``weight`` times the length of ``z``, which comes last, unchanged."""
    length = weight * torch.linalg.vector_norm(z, dim=1, keepdim=True)
    return torch.cat([*(length * F.normalize(each) for each in earlier), z], dim=1)


class Packing(nn.Module):
    """A trunk that gives several tensors, as one row for each input, so that it can be kept."""

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([each.flatten(1) for each in self.trunk(x)], dim=1)


class Unpacking(nn.Module):
    """The tail that takes those tensors. ``examples`` show their shapes."""

    def __init__(self, tail: nn.Module, examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.tail = tail
        self._shapes = [tuple(each.shape[1:]) for each in examples]

    def forward(self, packed: Tensor) -> Tensor:
        parts = packed.split(list(map(math.prod, self._shapes)), dim=1)
        shaped = (part.unflatten(1, s) for part, s in zip(parts, self._shapes, strict=True))
        z: Tensor = self.tail(*(each.contiguous() for each in shaped))
        return z
