"""The fixed random features of an embedding, and the map that keeps their coordinates fixed."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head._products import add_product, product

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
    divisor: Tensor  # of rows that are not normalised: the root of their first width
    # The part of each input, and of each feature but the constant. Both are empty without parts.
    input_parts: Tensor
    feature_parts: Tensor

    @classmethod
    def draw(cls, in_features: int, count: int, seed: int, parts: Sequence[int] = ()) -> Self:
        generator = torch.Generator().manual_seed(seed)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        narrowed = _MOST_LINEAR if in_features > _MOST_LINEAR else 0
        none = torch.empty(0, dtype=torch.int64, device="cpu")
        features = cls(
            normal(in_features, count),
            normal(count) * _OFFSET_SPREAD,
            normal(in_features),
            normal(in_features, narrowed) / math.sqrt(_MOST_LINEAR),
            normal(in_features, 0),
            torch.tensor(math.sqrt(in_features), dtype=torch.float32, device="cpu"),
            none,
            none,
        )
        if parts:
            features._divide(parts)
        return features

    def _divide(self, parts: Sequence[int]) -> None:
        """The parts take the features in turn."""
        self.input_parts = torch.repeat_interleave(torch.tensor(parts, device="cpu"))
        self.feature_parts = torch.arange(self.width - 1, device="cpu") % len(parts)
        if not self.narrowing.numel():
            self.feature_parts[len(self.offsets) :] = self.input_parts
        self.divisor = torch.ones_like(self.divisor)
        self._keep_parts_apart()

    def _keep_parts_apart(self) -> None:
        """A feature reads one part alone. So a useless part spoils no feature of another."""
        count, parts = len(self.offsets), self.input_parts[:, None]
        self.projection = self.projection * (parts == self.feature_parts[:count])
        if self.narrowing.numel():
            self.narrowing = self.narrowing * (parts == self.feature_parts[count:])

    @property
    def part_count(self) -> int:
        return int(self.input_parts.max()) + 1 if len(self.input_parts) else 0

    def penalty_scales(self, part_weights: Tensor) -> Tensor | float:
        """For each feature. To raise its penalty is the same as to shrink it."""
        if not len(part_weights):
            return 1.0
        return F.pad(1 / part_weights[self.feature_parts], (0, 1), value=1)

    @property
    def linear(self) -> int:
        return self.narrowing.shape[1] or len(self.projection)

    @property
    def width(self) -> int:
        return len(self.offsets) + self.linear + 1

    def matches(self, other: "Features") -> bool:
        """Up to the last digits, in which two processors may draw differently."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return all(a.shape == b.shape and a.allclose(b.to(a), atol=1e-5) for a, b in pairs)

    def scaled(self, z: Tensor, normalize: bool) -> Tensor:
        """Rows, or each of their parts, of about unit length."""
        if normalize and self.part_count:
            parts = z.float().split(self.input_parts.bincount().tolist(), dim=1)
            return torch.cat([F.normalize(part) for part in parts], dim=1)
        return F.normalize(z.float()) if normalize else z.float() / self.divisor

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

    def in_float64(self, rows: Tensor) -> Tensor:
        """The same for the sums, so that a row's are the same in any batch. It works in place."""
        rows, count = rows.double(), len(self.offsets)
        found = rows.new_empty(len(rows), self.width)
        angles = add_product(found[:, :count].copy_(self.offsets), rows, self.projection.double())
        angles[:, : count // 2].relu_()
        angles[:, count // 2 :].mul_(_WAVE_FREQUENCY).cos_().mul_(_WAVE_HEIGHT)
        linear = product(rows, self.narrowing.double()) if self.narrowing.numel() else rows
        found[:, count:-1], found[:, -1] = CONSTANT * linear, CONSTANT
        return found

    def shifted(self, shift: Tensor) -> Self:
        """With waves that go along with rows which move by ``shift``. Any phase suits a wave."""
        half, offsets = len(self.offsets) // 2, self.offsets.clone()
        offsets[half:] -= shift @ self.projection[:, half:]
        return replace(self, offsets=offsets)

    def tickets(self, rows: Tensor) -> Tensor:
        """A number from 0 to 1 that is as good as random, and depends on the row alone."""
        return (_TICKET_FREQUENCY * (rows.double() @ self.ticket_direction.double())) % 1

    def change_inputs(self, places: Tensor, names: Sequence[str], seed: int) -> Tensor:
        """``places`` has each input's earlier place, or -1. Gives the same for each feature."""
        count, old_width, is_new = len(self.offsets), self.width, places < 0
        was_narrowed = self.narrowing.numel() > 0
        is_narrowed = was_narrowed or len(places) > _MOST_LINEAR
        drawn = torch.zeros(len(places), count + 1 + _MOST_LINEAR * is_narrowed)
        for place in is_new.nonzero()[:, 0].tolist():
            numbers = _normal_for(names[place], seed, count + 1 + _MOST_LINEAR)
            drawn[place] = numbers[: drawn.shape[1]]
        projection, tickets, narrowing = drawn.to(self.offsets).tensor_split([count, count + 1], 1)
        narrowing = narrowing / math.sqrt(_MOST_LINEAR)

        linear = own = places
        if was_narrowed:
            narrowing[~is_new] = self.narrowing[places[~is_new]]
            linear = torch.arange(_MOST_LINEAR, device=places.device)
        elif is_narrowed:  # the inputs that had a linear feature of their own must keep it
            own = is_new.int().argsort(stable=True)[:_MOST_LINEAR]
            narrowing[own] = torch.eye(_MOST_LINEAR).to(narrowing)
            linear = places[own]
        projection[~is_new] = self.projection[places[~is_new]]
        tickets[~is_new, 0] = self.ticket_direction[places[~is_new]]
        self.projection, self.ticket_direction = projection.clone(), tickets[:, 0].clone()
        self.narrowing, self.coordinates = narrowing, narrowing.new_empty(len(places), 0)
        if self.part_count:  # new inputs join the last part
            self.input_parts = torch.where(is_new, self.part_count - 1, self.input_parts[places])
            if not was_narrowed:
                of_linear = self.input_parts[own] if is_narrowed else self.input_parts
                self.feature_parts = torch.cat([self.feature_parts[:count], of_linear])
            self._keep_parts_apart()
        features = torch.arange(old_width, device=places.device)
        linear = torch.where(linear < 0, -1, count + linear)
        return torch.cat([features[:count], linear, features[-1:]])

    def carry(self, before: Tensor, after: Tensor, summed: Callable[[Tensor], Tensor]) -> None:
        """``summed`` adds a tensor up over the ranks that share the head."""
        back = _map_back(before.double(), after.double(), summed).float()
        self.coordinates = back @ self.coordinates if self.coordinates.numel() else back


def take(values: Tensor, places: Tensor, dim: int) -> Tensor:
    """Like `index_select`, with zeros where a place is -1."""
    taken = values.index_select(dim, places.clamp(min=0))
    return taken.index_fill_(dim, (places < 0).nonzero()[:, 0], 0)


def _normal_for(name: str, seed: int, count: int) -> Tensor:
    """Depends on nothing else, so an input gets the same features whenever it comes."""
    digest = hashlib.sha256(repr((seed, name)).encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:7], "little"))
    return torch.randn(count, generator=generator, dtype=torch.float32, device="cpu")


def _map_back(before: Tensor, after: Tensor, summed: Callable[[Tensor], Tensor]) -> Tensor:
    """Ridge regression toward the identity, with a penalty by generalised cross-validation."""
    moves = before - after
    gram, cross = summed(torch.stack([after.T @ after, after.T @ moves]))
    rows, moved = summed(torch.stack([moves.new_tensor(len(moves)), moves.square().sum()]))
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
