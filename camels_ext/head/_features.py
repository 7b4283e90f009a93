"""The fixed random features of an embedding, and the map that keeps their coordinates fixed."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext import _ranks

# The last feature, and the scale of the linear ones. It is large, so they are barely penalised.
CONSTANT = 30.0
_MOST_LINEAR = 2048
_OFFSET_SPREAD, _WAVE_FREQUENCY, _WAVE_HEIGHT = 0.5, 1.5, 0.5
# Coarse enough that an encoder's rounding errors rarely change a row's ticket.
_TICKET_FREQUENCY = 251.0
_CAUTION = 1.4  # cross-validation alone tends to fit too closely


@dataclass
class Features:
    projection: Tensor  # (in_features, random features)
    offsets: Tensor
    ticket_direction: Tensor
    narrowing: Tensor  # to the linear features, where the inputs are too many; else empty
    coordinates: Tensor  # from today's embeddings to the first ones; empty until one has moved

    @classmethod
    def draw(cls, in_features: int, count: int, seed: int) -> Self:
        generator = torch.Generator().manual_seed(seed)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        narrowed = _MOST_LINEAR if in_features > _MOST_LINEAR else 0
        return cls(
            normal(in_features, count),
            normal(count) * _OFFSET_SPREAD,
            normal(in_features),
            normal(in_features, narrowed) / math.sqrt(_MOST_LINEAR),
            normal(in_features, 0),
        )

    @property
    def width(self) -> int:
        return min(len(self.projection), _MOST_LINEAR) + len(self.offsets) + 1

    def scaled(self, z: Tensor, normalize: bool) -> Tensor:
        """Rows of about unit length."""
        return F.normalize(z.float()) if normalize else z.float() / math.sqrt(z.shape[1])

    def in_first_coordinates(self, z: Tensor, normalize: bool) -> Tensor:
        moved = z.float() @ self.coordinates if self.coordinates.numel() else z
        return self.scaled(moved, normalize)

    def __call__(self, rows: Tensor) -> Tensor:
        """Half are ramps, which extrapolate, and half are waves, which resolve fine detail."""
        angles = torch.addmm(self.offsets, rows, self.projection)
        half = len(self.offsets) // 2
        ramps, waves = angles[:, :half].relu(), (_WAVE_FREQUENCY * angles[:, half:]).cos()
        linear = rows @ self.narrowing if self.narrowing.numel() else rows
        constant = torch.full_like(rows[:, :1], CONSTANT)
        return torch.cat([ramps, _WAVE_HEIGHT * waves, CONSTANT * linear, constant], dim=1)

    def tickets(self, rows: Tensor) -> Tensor:
        """A number from 0 to 1 that is as good as random, and depends on the row alone."""
        return (_TICKET_FREQUENCY * (rows.double() @ self.ticket_direction.double())) % 1

    def carry(self, before: Tensor, after: Tensor) -> None:
        back = _map_back(before.double(), after.double()).float()
        self.coordinates = back @ self.coordinates if self.coordinates.numel() else back


def _map_back(before: Tensor, after: Tensor) -> Tensor:
    """Ridge regression toward the identity, with a penalty by generalised cross-validation."""
    moves = before - after
    gram, cross = _ranks.summed(torch.stack([after.T @ after, after.T @ moves]))
    rows, moved = _ranks.summed(torch.stack([moves.new_tensor(len(moves)), moves.square().sum()]))
    spreads, axes = torch.linalg.eigh(gram)
    spreads, cross = spreads.clamp(min=0), axes.T @ cross
    penalties = torch.logspace(2, -5, 15).to(gram)[:, None]
    inverses = 1 / (spreads + penalties)
    explained = (cross.square().sum(dim=1) * inverses * (2 - spreads * inverses)).sum(dim=1)
    spare_rows = rows - _CAUTION * (spreads * inverses).sum(dim=1)
    errors = torch.where(spare_rows > 0, (moved - explained) / spare_rows.square(), math.inf)
    back: Tensor = torch.eye(len(gram)).to(gram) + axes @ (
        inverses[errors.argmin(), :, None] * cross
    )
    return back
