"""Short salted hashes of rows, by which they are known again."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from camels_train import sharing
from camels_train.data import Samples, scratch
from camels_train.data.inputs import Array
from camels_train.data.source import Ids, Part, Query

_FEWEST_FRACTIONS = 3  # in a detailed row
_ROWS_TO_JUDGE = 20
HASHES = ("inputs", "cores", "ids", "answers")


def _none() -> Array:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True)
class Fingerprints:
    """Each array has an entry of 64 bits for each row."""

    inputs: Array = field(default_factory=_none)
    # As `inputs`, but only of the columns that varied in the first stage. The others may hold the
    # date of the export, or may have been filled in since.
    cores: Array = field(default_factory=_none)
    ids: Array = field(default_factory=_none)  # 0 for a row that has none
    answers: Array = field(default_factory=_none)  # a class's place, or a number's bits
    id_column: str = ""
    are_detailed: bool = False  # whether rows hold so much that two are not equal by chance
    ids_may_start_anew: bool = True  # in each file

    def __len__(self) -> int:
        return len(self.inputs)

    @cached_property
    def contents(self) -> Array:
        """Of the inputs and the label."""
        return self.inputs ^ mixed(self.answers)

    def digests(self) -> list[str]:
        """Of all the rows together: in their order, and in any."""
        both = np.stack([self.contents, self.ids], axis=1)
        orders = both, both[np.lexsort(both.T)][::-1]
        return [hashlib.sha256(each.astype("<u8").tobytes()).hexdigest()[:32] for each in orders]

    def subset(self, rows: Array) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in HASHES})

    def beside(self, new: "Fingerprints") -> Self:
        """Ids of another column say nothing about the new ones."""
        if new.id_column in ("", self.id_column):
            return self
        return replace(self, ids=np.zeros_like(self.ids), id_column=new.id_column)

    def plus(self, new: "Fingerprints") -> Self:
        old = self.beside(new)
        joined: dict[str, Any] = {n: np.append(getattr(old, n), getattr(new, n)) for n in HASHES}
        return replace(old, **joined)


@dataclass(frozen=True)
class Identities:
    """What tells some rows apart. That is their texts, or their table's cells, or their samples."""

    samples: Samples | None
    texts: Sequence[str] | None = None
    cells: scratch.AnyArray | None = None
    ids: Ids | None = None

    @classmethod
    def of(cls, rows: Part | Query, ids: Ids | None, samples: Callable[[], Samples]) -> Self:
        """Learning and forgetting must agree on this, or a row would not be found again."""
        if rows.texts is not None:
            return cls(None, rows.texts, ids=ids)
        if rows.contents is not None:
            return cls(None, cells=rows.contents(), ids=ids)
        return cls(samples(), ids=ids)

    def _block(self, rows: slice) -> Array:
        if self.cells is not None:
            return self.cells[rows]
        assert self.samples is not None
        return self.samples[torch.arange(rows.start, rows.stop)].numpy()

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        if self.cells is not None:
            return self.cells.shape
        assert self.samples is not None
        return len(self.samples), *self._block(slice(0, 1)).shape[1:]

    def blocks(self) -> Iterator[Array]:
        """The rows' numbers, some at a time."""
        return map(self._block, scratch.blocks(self._shape))

    @cached_property
    def are_columns(self) -> bool:
        return self.texts is None and len(self._shape) == 2

    @cached_property
    def are_detailed(self) -> bool:
        if not self.are_columns:
            return self.texts is None
        fractions = (next(self.blocks())[:1000] % 1 > 0).sum(axis=1)
        return bool(np.median(fractions) >= _FEWEST_FRACTIONS)

    @cached_property
    def _whole(self) -> list[bytes]:
        """Images are read once, however many salts there are."""

        def digests(rows: slice) -> list[bytes]:
            return [hashlib.blake2b(row.tobytes()).digest() for row in self._block(rows)]

        found = sharing.each(digests, scratch.blocks(self._shape), at_once=16)
        return [digest for some in found for digest in some]

    def rows(self, columns: list[int] | None) -> Iterable[bytes]:
        """Later columns come last, so a row that is empty there keeps its bytes."""
        if self.texts is not None:
            return map(_encoded, self.texts)
        if not self.are_columns:
            return self._whole
        chosen = (block if columns is None else block[:, columns] for block in self.blocks())
        return (row.tobytes().rstrip(b"\0") for block in chosen for row in canonical(block))


class Hashes(NamedTuple):
    inputs: Array
    cores: Array
    ids: Array
    seals: Array  # Each hides its row's number from whoever lacks the row.


@dataclass(frozen=True)
class Hasher:
    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    core: list[int] | None = None  # a table's columns, by their places. None stands for all.
    rest: list[int] | None = None  # the other columns. None takes any that there are.

    def for_first(self, rows: Identities) -> Self:
        """With all columns in the core, if the rows are too few to tell."""
        if rows.cells is None or not rows.are_columns:
            return self
        first = rows.cells[:1].view(np.uint64)
        varies = np.any([(b.view(np.uint64) != first).any(axis=0) for b in rows.blocks()], axis=0)
        if len(rows.cells) < _ROWS_TO_JUDGE or not varies.any():
            varies[:] = True
        return replace(self, core=np.flatnonzero(varies).tolist())

    def for_columns(self, places: Sequence[int]) -> Self:
        """For just the columns so far, which from now on have those places."""
        if self.core is None:
            return self
        rest = sorted(set(range(len(places))) - set(self.core)) if self.rest is None else self.rest
        return replace(self, core=[places[n] for n in self.core], rest=[places[n] for n in rest])

    def __call__(self, rows: Identities) -> Hashes:
        inputs = cores = self._hashes(rows.rows(self.core))
        if self.core is not None and rows.are_columns:
            columns = range(next(rows.blocks()).shape[1])
            if rest := self.for_columns(columns).rest:
                inputs = self._hashes(rows.rows(self.core + rest))
        ids = np.zeros(len(inputs), np.uint64)
        if rows.ids:
            is_given = np.array(list(map(bool, rows.ids.values)))
            ids[is_given] = self._hashes(map(_encoded, filter(None, rows.ids.values)))[:, 0]
        return Hashes(inputs[:, 0], cores[:, 0], ids, cores[:, 1])

    def _hashes(self, rows: Iterable[bytes]) -> Array:
        key = self.salt.encode()
        digests = bytearray()
        for row in rows:
            digests += hashlib.blake2b(row, digest_size=16, key=key).digest()
        return np.frombuffer(digests, "<u8").astype(np.uint64, copy=False).reshape(-1, 2)


def mixed(numbers: Array) -> Array:
    """The last steps of SplitMix64. It leaves 0 at 0."""
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return numbers


def earlier_equals(values: Array) -> Array:
    """For each value, how many equal ones stand before it."""
    order = values.argsort(kind="stable")
    in_order, found = values[order], np.empty(len(order), int)
    found[order] = np.arange(len(order)) - np.searchsorted(in_order, in_order)
    return found


def occurrences(values: Array, among: Array) -> Array:
    """How often each value stands in ``among``."""
    among = np.sort(among)
    found: Array = np.searchsorted(among, values, "right") - np.searchsorted(among, values)
    return found


def places_in(values: Array, among: Array) -> Array:
    """Each value's first place in ``among``, or -1."""
    if len(among) == 0:
        return np.full(len(values), -1)
    order = among.argsort(kind="stable")
    places = order[np.searchsorted(among[order], values).clip(max=len(among) - 1)]
    return np.where(among[places] == values, places, -1)


def canonical(values: Array) -> Array:
    """The same bits for a number however it was saved. Only an empty cell is all zeros."""
    values = values.astype(np.float64)
    rounded = np.where(values == values.round(), values, values.astype(np.float32))
    rounded[rounded == 0] = -0.0
    return np.where(np.isnan(rounded), 0.0, rounded).astype("<f8", order="C")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
