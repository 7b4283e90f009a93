"""All that ridge regression needs to know of its rows. Sums add, subtract and scale."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head._features import CONSTANT, take
from camels_ext.head._grams import DenseGram, Gram, ThinGram
from camels_ext.head._products import add_gram, mirrored, product

NO_CLASS = -1  # the label of a row whose class has been dropped
_BAND = 32
_MOST_THIN = 0.4  # rows for each feature, up to which a `ThinGram` is the faster
_LARGEST_PACKED = 2**31 - 2**10


def outputs_of(y: Tensor) -> int:
    """How many these targets need."""
    return y.shape[1] if y.ndim == 2 else int(y.max()) + 1


class Rows(NamedTuple):
    """What some rows add to the sums. A row that is taken out has a negative weight."""

    features: Tensor  # (n, D)
    weights: Tensor  # (n,): in the Gram matrix
    outputs: Tensor  # the columns of `cross` that change
    targets: Tensor  # (n, len(outputs)), times the weights

    @classmethod
    def of(cls, features: Tensor, y: Tensor, weights: Tensor) -> Self:
        if y.is_floating_point():
            outputs = torch.arange(y.shape[1], device=y.device)
            return cls(features, weights, outputs, y * weights[:, None])
        if y.dtype == torch.bool:  # tags
            outputs = y.any(dim=0).nonzero()[:, 0]
            return cls(features, weights, outputs, y[:, outputs] * weights[:, None])
        outputs = y[y != NO_CLASS].unique()
        return cls(features, weights, outputs, (y[:, None] == outputs) * weights[:, None])

    def plus(self, other: "Rows") -> "Rows":
        """Of the same features."""
        outputs, places = torch.cat([self.outputs, other.outputs]).unique(return_inverse=True)
        targets = self.targets.new_zeros(len(self.targets), len(outputs))
        targets.index_add_(1, places, torch.cat([self.targets, other.targets], dim=1))
        return Rows(self.features, self.weights + other.weights, outputs, targets)


@dataclass
class Sums:
    """Over the rows that are trained on (part 0) and those held out (part 1), in float64.

    The last feature is a constant. Read the Gram matrices through `gram` or `settled`.
    """

    grams: Tensor  # (D + 1, D): the two symmetric matrices share it, with a triangle each
    cross: Tensor  # (2, D, outputs): features times targets, which for classes are one-hot
    rows: Tensor  # (2,): how many there are, whatever their weights
    sizes: Tensor  # (2, outputs): the same for each class
    squares: Tensor  # of the weights
    _is_blank = False  # whether `grams` is zero, and all rows are deferred

    def __post_init__(self) -> None:
        # A pass over `grams` costs more than a few rows do. So it may lag behind: it is yet to be
        # multiplied by `_fading`, and to get the rows in `_deferred`.
        self._fading = 1.0
        self._deferred: list[tuple[int, Tensor, Tensor]] = []  # the part, features and weights
        self._shares_grams = False

    @classmethod
    def zeros(cls, width: int, device: torch.device) -> Self:
        shapes = (width + 1, width), (2, width, 0), (2,), (2, 0), ()
        sums = cls(*(torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes))
        sums._is_blank = True
        return sums

    def replaced(self, grams: list[Tensor], cross: Tensor) -> "Sums":
        """Of the same rows, under other features."""
        both = cross.new_zeros(cross.shape[1] + 1, cross.shape[1])
        for part, gram in enumerate(grams):
            _upper_triangle(both, part).add_(gram.triu())
        return Sums(both, cross, self.rows.clone(), self.sizes.clone(), self.squares.clone())

    def taken(self, places: Tensor) -> "Sums":
        """Of the features at those places. At -1 is one that was 0 in all rows."""
        grams = [take(take(self.gram(part), places, 0), places, 1) for part in (0, 1)]
        return self.replaced(grams, take(self.cross, places, 1))

    def copy(self) -> "Sums":
        """Shares the Gram matrices until either changes them."""
        self._shares_grams = True
        twin = copy.copy(self)
        twin._deferred = list(self._deferred)
        for name in ("cross", "rows", "sizes", "squares"):
            setattr(twin, name, getattr(self, name).clone())
        return twin

    def settled(self) -> Self:
        """With `grams` up to date."""
        if self._fading == 1 and not self._deferred:
            return self
        grams = self.grams * self._fading  # a new tensor, so an interruption changes nothing
        for part in (0, 1):
            if own := [rows for rows in self._deferred if rows[0] == part]:
                features = torch.cat([rows[1] for rows in own])
                add_gram(_upper_triangle(grams, part), features, torch.cat([r[2] for r in own]))
        self.grams, self._fading, self._deferred, self._shares_grams = grams, 1.0, [], False
        self._is_blank = False
        return self

    def both_grams(self) -> list[Gram]:
        """To solve with."""
        if not self._is_blank:
            return [DenseGram(self.gram(part)) for part in (0, 1)]
        rows: list[list[Tensor]] = [[self.grams[:0]], [self.grams[:0]]]
        for part, features, weights in self._deferred:
            rows[part].append(features * weights.sqrt()[:, None])
        return [ThinGram(torch.cat(own)) for own in rows]

    def gram(self, part: int) -> Tensor:
        return mirrored(_upper_triangle(self.settled().grams, part))

    def corner(self, width: int) -> Tensor:
        """Both Gram matrices of the last ``width`` features. It is cheap for a few."""
        last = self.grams[-width - 1 :, -width:]
        uppers = torch.stack([_upper_triangle(last, part) for part in (0, 1)])
        corners = self._fading * (uppers.triu() + uppers.triu(1).mT)
        for part, features, weights in self._deferred:
            corners[part].addmm_(features[:, -width:].T * weights, features[:, -width:])
        return corners

    def diagonals(self) -> Tensor:
        """(2, D): each feature's weighted sum of squares."""
        found = self._fading * torch.stack([self.grams.diagonal(), self.grams.diagonal(-1)])
        for part, features, weights in self._deferred:
            found[part] += weights @ features.square()
        return found

    def totals(self) -> Tensor:
        """(2, D): each feature's weighted sum."""
        totals = self._fading / CONSTANT * torch.stack([self.grams[:-1, -1], self.grams[-1]])
        for part, features, weights in self._deferred:
            totals[part] += weights @ features
        return totals

    @property
    def typical_weight(self) -> float:
        """The weighted mean of the weights. It is 1 if all are."""
        return float(self.squares / (self.totals()[:, -1].sum() / CONSTANT))

    def widen(self, outputs: int) -> None:
        if (missing := outputs - self.cross.shape[2]) > 0:
            self.cross, self.sizes = (F.pad(t, (0, missing)) for t in (self.cross, self.sizes))

    def add(self, part: int, rows: Rows, defer: bool = False) -> None:
        is_thin = self.rows.sum() <= _MOST_THIN * len(self.grams) and (rows.weights >= 0).all()
        self._is_blank &= bool(is_thin)
        defer |= self._is_blank
        if defer and self._deferred and self._deferred[-1][0] == part:
            _, features, weights = self._deferred.pop()
            joined = torch.cat([features, rows.features]), torch.cat([weights, rows.weights])
            self._deferred.append((part, *joined))
        elif defer:
            self._deferred.append((part, rows.features, rows.weights))
        elif rows.weights.any():
            if self.settled()._shares_grams:
                self.grams, self._shares_grams = self.grams.clone(), False
            add_gram(_upper_triangle(self.grams, part), rows.features, rows.weights)
        self.cross[part][:, rows.outputs] += product(rows.targets.T, rows.features).T
        self.squares += (rows.weights * rows.weights.abs()).sum()

    def count(self, y: Tensor, held_out: Tensor, sign: int) -> None:
        for part, mask in enumerate([~held_out, held_out]):
            self.rows[part] += sign * mask.sum()
            if y.dtype == torch.bool:
                self.sizes[part, : y.shape[1]] += sign * y[mask].sum(dim=0)
            elif not y.is_floating_point():
                own = y[mask & (y != NO_CLASS)]
                self.sizes[part] += sign * own.bincount(minlength=self.sizes.shape[1])

    def plus(self, other: "Sums") -> "Sums":
        first, second = self.settled().copy(), other.settled().copy()
        for each in (first, second):
            each.widen(max(self.cross.shape[2], other.cross.shape[2]))
        return Sums(*(getattr(first, name) + getattr(second, name) for name in FIELDS))

    def fade(self, factor: float) -> None:
        self._fading *= factor
        self._deferred = [(part, rows, factor * weights) for part, rows, weights in self._deferred]
        self.cross, self.squares = factor * self.cross, factor**2 * self.squares

    def map_classes(self, places: Tensor) -> None:
        """``places`` has each class's new place, or `NO_CLASS`. Those with the same are joined."""
        self.widen(len(places))
        kept, count = places != NO_CLASS, int(places.max()) + 1
        self.cross, self.sizes = (
            t.new_zeros(*t.shape[:-1], count).index_add_(t.ndim - 1, places[kept], t[..., kept])
            for t in (self.cross, self.sizes)
        )

    def clear_the_empty(self, has_classes: bool) -> None:
        """Where no row is left, the subtraction's rounding errors would still point to the rows."""
        is_empty = self.sizes == 0 if has_classes else self.rows[:, None] == 0
        self.cross = self.cross.masked_fill(is_empty[:, None], 0)
        if self.diagonals()[self.rows == 0].any():
            grams = [self.gram(part) * (self.rows[part] > 0) for part in (0, 1)]
            self.grams, self._shares_grams = self.replaced(grams, self.cross).grams, False

    def round(self, step: float) -> None:
        self.grams, self._shares_grams = (self.settled().grams / step).round_().mul_(step), False

    def packed(self) -> tuple[Tensor, Tensor]:
        """`grams` in 32 bits, as shares of the most that their diagonals allow, and those units."""
        grams, diagonals = self.settled().grams, self.diagonals()
        # The floor leaves room for the rounding errors around a feature that is always 0.
        floor = diagonals[:, :-1].mean(dim=1, keepdim=True) / 100
        units = (2 * (diagonals.abs() + floor.abs()) / _LARGEST_PACKED).sqrt().clamp(min=1e-100)
        shares = torch.empty_like(grams, dtype=torch.int32)
        for band, products in _products(units):
            shares[band] = (
                (grams[band] / products).round_().clamp_(-_LARGEST_PACKED, _LARGEST_PACKED)
            )
        return shares, units

    def packing_error(self) -> float:
        """About how far `packed` moves an eigenvalue."""
        mean = float(self.diagonals().sum(dim=0)[:-1].mean())
        return 4 * mean / _LARGEST_PACKED * math.sqrt(len(self.grams))


FIELDS = ("grams", "cross", "rows", "sizes", "squares")


def unpacked(shares: Tensor, units: Tensor) -> Tensor:
    grams = shares.double()
    for band, products in _products(units):
        grams[band] *= products
    return grams


def _products(units: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each pair's product, laid out as `grams` is, in bands of rows that fit in the cache."""
    upper, lower = F.pad(units[0], (0, 1)), F.pad(units[1], (1, 0))
    for start in range(0, len(upper), _BAND):
        band = slice(start, start + _BAND)
        products = upper[band].outer(units[0]).triu_(start)
        yield band, products.add_(lower[band].outer(units[1]).tril_(start - 1))


def _upper_triangle(grams: Tensor, part: int) -> Tensor:
    return grams[1:].T if part else grams[:-1]
