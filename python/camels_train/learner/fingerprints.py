"""A short salted hash of each row that has been learned, by which it is known again."""

import hashlib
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
_FRACTIONS_OF_A_DETAILED_ROW = 3


def _none() -> Array:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True)
class Fingerprints:
    """In the order of the rows."""

    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    contents: Array = field(default_factory=_none)  # of the inputs and the label
    ids: Array = field(default_factory=_none)  # 0 for a row that has none
    id_column: str = ""
    are_detailed: bool = False  # whether rows hold so much that two are not equal by chance

    def __len__(self) -> int:
        return len(self.contents)

    def of(self, part: Part, samples: Samples | None, classes: list[str]) -> "Fingerprints":
        """Those of further rows. ``samples`` is needed unless the part has contents or texts."""
        are_detailed = False
        rows: Iterable[bytes]
        if part.texts is not None:
            rows = map(_encoded, part.texts)
        else:
            first = next(blocks := blocks_of(part, samples))
            fractions = np.median((first % 1 > 0).reshape(len(first), -1).sum(axis=1))
            are_detailed = bool(first.ndim > 2 or fractions >= _FRACTIONS_OF_A_DETAILED_ROW)
            rows = (row for block in ([first], blocks) for each in block for row in _rows(each))
        if isinstance(part.y, labels.Labels):
            names = [_encoded(name) + b"\xff" for name in labels.as_known(part.y.names, classes)]
            answers = [names[code] for code in part.y.codes.tolist()]
        else:
            answers = [bits.tobytes() for bits in canonical(part.y)]
        contents = self._hashes(answer + row for answer, row in zip(answers, rows, strict=True))
        ids = np.zeros_like(contents)
        if part.ids:
            is_given = np.array(list(map(bool, part.ids.values)))
            ids[is_given] = self._hashes(map(_encoded, filter(None, part.ids.values)))
        column = part.ids.column if part.ids else ""
        return Fingerprints(self.salt, contents, ids, column, are_detailed)

    def _hashes(self, rows: Iterable[bytes]) -> Array:
        key = self.salt.encode()
        digests = (hashlib.blake2b(row, digest_size=8, key=key).digest() for row in rows)
        return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)

    def repeats(self) -> Array:
        """For each row, how many earlier ones have its content."""
        order = self.contents.argsort(kind="stable")
        found = np.empty(len(order), int)
        in_order = self.contents[order]
        found[order] = np.arange(len(order)) - np.searchsorted(in_order, in_order)
        return found

    def digests(self) -> list[str]:
        """Of all the rows together: in their order, and in any."""
        both = np.stack([self.contents, self.ids], axis=1)
        orders = both, both[np.lexsort(both.T)][::-1]
        return [hashlib.sha256(each.astype("<u8").tobytes()).hexdigest()[:32] for each in orders]

    def subset(self, rows: Array) -> "Fingerprints":
        return replace(self, contents=self.contents[rows], ids=self.ids[rows])

    def beside(self, new: "Fingerprints") -> "Fingerprints":
        """Ids of another column say nothing about the new ones."""
        if new.id_column in ("", self.id_column):
            return self
        return replace(self, ids=np.zeros_like(self.ids), id_column=new.id_column)

    def plus(self, new: "Fingerprints") -> "Fingerprints":
        old = self.beside(new)
        contents, ids = np.append(old.contents, new.contents), np.append(old.ids, new.ids)
        return replace(old, contents=contents, ids=ids)

    def stored(self) -> dict[str, Any]:
        kept = self.contents, self.ids if self.ids.any() else _none()
        contents, ids = (torch.tensor(each.view(np.int64)) for each in kept)
        return {"salt": self.salt, "contents": contents, "ids": ids, "id_column": self.id_column}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        contents, ids = (stored[key].numpy().view(np.uint64) for key in ("contents", "ids"))
        ids = ids if len(ids) else np.zeros_like(contents)
        return cls(stored["salt"], contents, ids, stored["id_column"])


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def blocks_of(part: Part, samples: Samples | None) -> Iterator[Array]:
    """The rows' inputs, some at a time."""
    if part.contents is not None:
        chunks: Iterable[Array] = [part.contents()]
    else:
        assert samples is not None
        chunks = (chunk.x.numpy() for chunk in samples.chunks())
    for chunk in chunks:
        size = max(_VALUES_AT_ONCE // chunk[0].size, 1)
        yield from (chunk[start : start + size] for start in range(0, len(chunk), size))


def canonical(values: Array) -> Array:
    """The same bits for a number however it was saved. Only an empty cell is all zeros."""
    values = values.astype(np.float64)
    rounded = np.where(values == values.round(), values, values.astype(np.float32))
    rounded[rounded == 0] = -0.0
    return np.where(np.isnan(rounded), 0.0, rounded).astype("<f8", order="C")


def _rows(block: Array) -> Iterator[bytes]:
    if block.ndim > 2:
        return (row.tobytes() for row in block)
    # A column that was empty at first comes last, so rows that are empty there keep their hash.
    return (row.tobytes().rstrip(b"\0") for row in canonical(block))
