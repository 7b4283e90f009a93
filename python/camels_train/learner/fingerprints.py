"""A short salted hash of each row that has been learned, by which it is known again."""

import hashlib
import itertools
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from camels_train.data import Samples, labels
from camels_train.data.inputs import Array
from camels_train.data.source import Part

_VALUES_AT_ONCE = 2**22
_FEWEST_FRACTIONS = 3  # in a detailed row
_ROWS_TO_JUDGE = 20
_HASHES, _SETTINGS = ("contents", "ids", "cores"), ("salt", "core_columns", "id_column")


def _none() -> Array:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True)
class Fingerprints:
    """In the order of the rows."""

    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    contents: Array = field(default_factory=_none)  # of the inputs and the label
    ids: Array = field(default_factory=_none)  # 0 for a row that has none
    # As `contents`, but only of the columns that varied in the first stage. The others may hold the
    # date of the export, or may have been filled in since.
    cores: Array = field(default_factory=_none)
    core_columns: list[int] | None = None
    id_column: str = ""
    are_detailed: bool = False  # whether rows hold so much that two are not equal by chance

    def __len__(self) -> int:
        return len(self.contents)

    def of(self, part: Part, samples: Samples | None, classes: list[str]) -> "Fingerprints":
        """Those of further rows. ``samples`` is needed unless the part has contents or texts."""
        if isinstance(part.y, labels.Labels):
            names = [_encoded(name) + b"\xff" for name in labels.as_known(part.y.names, classes)]
            answers = [names[code] for code in part.y.codes.tolist()]
        else:
            answers = [bits.tobytes() for bits in canonical(part.y)]

        def hashes(rows: Iterable[bytes]) -> Array:
            return self._hashes(answer + row for answer, row in zip(answers, rows, strict=True))

        core, are_detailed = self.core_columns, False
        if part.texts is not None:
            contents = cores = hashes(map(_encoded, part.texts))
        elif part.contents is None:
            first = next(blocks := blocks_of(part, samples))
            are_detailed = _are_detailed(first)
            contents = cores = hashes(_rows(itertools.chain([first], blocks)))
        else:
            x = part.contents()
            core, are_detailed = core or _varying(x), _are_detailed(x[:1000])
            contents = cores = hashes(_rows(_split(x[:, core])))
            if rest := sorted(set(range(x.shape[1])) - set(core)):
                contents = hashes(_rows(_split(x[:, core + rest])))
        ids = np.zeros_like(contents)
        if part.ids:
            is_given = np.array(list(map(bool, part.ids.values)))
            ids[is_given] = self._hashes(map(_encoded, filter(None, part.ids.values)))
        column = part.ids.column if part.ids else ""
        return Fingerprints(self.salt, contents, ids, cores, core, column, are_detailed)

    def _hashes(self, rows: Iterable[bytes]) -> Array:
        key = self.salt.encode()
        digests = (hashlib.blake2b(row, digest_size=8, key=key).digest() for row in rows)
        return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)

    def digests(self) -> list[str]:
        """Of all the rows together: in their order, and in any."""
        both = np.stack([self.contents, self.ids], axis=1)
        orders = both, both[np.lexsort(both.T)][::-1]
        return [hashlib.sha256(each.astype("<u8").tobytes()).hexdigest()[:32] for each in orders]

    def subset(self, rows: Array) -> "Fingerprints":
        contents, ids, cores = self.contents[rows], self.ids[rows], self.cores[rows]
        return replace(self, contents=contents, ids=ids, cores=cores)

    def beside(self, new: "Fingerprints") -> "Fingerprints":
        """Ids of another column say nothing about the new ones."""
        if new.id_column in ("", self.id_column):
            return self
        return replace(self, ids=np.zeros_like(self.ids), id_column=new.id_column)

    def plus(self, new: "Fingerprints") -> "Fingerprints":
        old = self.beside(new)
        contents, ids, cores = (np.append(getattr(old, n), getattr(new, n)) for n in _HASHES)
        columns = old.core_columns or new.core_columns
        return replace(old, contents=contents, ids=ids, cores=cores, core_columns=columns)

    def stored(self) -> dict[str, Any]:
        """Without hashes that say nothing more."""
        hashes = {"contents": self.contents}
        if self.ids.any():
            hashes["ids"] = self.ids
        if (self.cores != self.contents).any():
            hashes["cores"] = self.cores
        stored = {name: torch.tensor(each.view(np.int64)) for name, each in hashes.items()}
        return stored | {name: getattr(self, name) for name in _SETTINGS}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        hashes = {name: stored[name].numpy().view(np.uint64) for name in _HASHES if name in stored}
        usual = {"ids": np.zeros_like(hashes["contents"]), "cores": hashes["contents"]}
        return cls(**usual | hashes, **{name: stored[name] for name in _SETTINGS})


def earlier_equals(values: Array) -> Array:
    """For each value, how many equal ones stand before it."""
    order = values.argsort(kind="stable")
    in_order, found = values[order], np.empty(len(order), int)
    found[order] = np.arange(len(order)) - np.searchsorted(in_order, in_order)
    return found


def _are_detailed(block: Array) -> bool:
    return bool(block.ndim > 2 or np.median((block % 1 > 0).sum(axis=1)) >= _FEWEST_FRACTIONS)


def _varying(x: Array) -> list[int]:
    """All columns, if the rows are too few to tell."""
    varies = [bool((column != column[0]).any()) for column in x.view(np.uint64).T]
    if len(x) < _ROWS_TO_JUDGE or not any(varies):
        return list(range(x.shape[1]))
    return np.flatnonzero(varies).tolist()


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _split(x: Array) -> Iterator[Array]:
    size = max(_VALUES_AT_ONCE // x[0].size, 1)
    return (x[start : start + size] for start in range(0, len(x), size))


def blocks_of(part: Part, samples: Samples | None) -> Iterator[Array]:
    """The rows' inputs, some at a time."""
    if part.contents is not None:
        return _split(part.contents())
    assert samples is not None
    return (block for chunk in samples.chunks() for block in _split(chunk.x.numpy()))


def canonical(values: Array) -> Array:
    """The same bits for a number however it was saved. Only an empty cell is all zeros."""
    values = values.astype(np.float64)
    rounded = np.where(values == values.round(), values, values.astype(np.float32))
    rounded[rounded == 0] = -0.0
    return np.where(np.isnan(rounded), 0.0, rounded).astype("<f8", order="C")


def _rows(blocks: Iterable[Array]) -> Iterator[bytes]:
    for block in blocks:
        if block.ndim > 2:
            yield from (row.tobytes() for row in block)
        else:  # later columns come last, so a row that is empty there keeps its hash
            yield from (row.tobytes().rstrip(b"\0") for row in canonical(block))
