"""A table that is too long for memory. It is read in pieces, and then used column by column.

So every judgement of a column still sees all its rows, as in a short table.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from camels_train.data import formats, scratch
from camels_train.data.inputs import Array

_Piece = Callable[[], Any] | int  # gives the cells, or is their number if all are empty


def joined(parts: Sequence[Any]) -> pd.Series:
    """A column's cells, from its pieces. Empty ones have no say in its type."""
    series = [pd.Series(np.full(p, np.nan) if isinstance(p, int) else p, copy=False) for p in parts]
    filled = [each for each in series if each.notna().any()] or series
    if all(isinstance(each.dtype, pd.CategoricalDtype) for each in filled):
        return pd.concat([each.astype(object) for each in series]).astype("category")
    kind = filled[0].dtype
    if all(each.dtype == kind for each in filled) and not types.is_numeric_dtype(kind):
        series = [each.astype(kind) for each in series]
    return pd.concat(series)


def _has_images(cells: pd.Series) -> bool:
    """Other bytes may be ids or labels."""
    first = cells.dropna().iloc[:1].tolist() if cells.dtype == object else []
    if not first or not isinstance(content := formats.content_of(first[0]), bytes):
        return False
    from camels_train import pixels

    return pixels.is_image(pixels.Embedded("", content))


class LongFrame:
    """Has the members of a data frame that a `Sheet` needs, with its cells in a temporary file."""

    def __init__(self) -> None:
        self.file = scratch.File()
        self.sizes = Counter[str]()  # the bytes of each column
        self._pieces: dict[str, list[_Piece]] = {}
        self._indexes: list[pd.Index] = []  # of the pieces
        self._kept: Array | None = None  # the places of the rows that are left, unless all are
        self._latest: tuple[str, pd.Series] | None = None
        self.index = pd.Index([])

    def extend(self, frames: Iterable[pd.DataFrame]) -> None:
        """A piece may lack some columns."""
        for frame in frames:
            for name in frame.columns:
                self._pieces.setdefault(name, [len(index) for index in self._indexes])
            for name, pieces in self._pieces.items():
                pieces.append(self._put_away(name, frame[name]) if name in frame else len(frame))
            self._indexes.append(frame.index)
        self.index = self._indexes[0].append(self._indexes[1:])
        self._indexes = [self.index]

    def _put_away(self, name: str, cells: pd.Series) -> _Piece:
        if _has_images(cells):  # which stay in the file even while their column is in use
            held = cells.map(self._as_stored).array
            return lambda: held
        place = self.file.store(cells.array)
        self.sizes[name] += place[1]
        return lambda: self.file.load(*place)

    def _as_stored(self, cell: Any) -> Any:
        if not isinstance(content := formats.content_of(cell), bytes):
            return cell
        place = self.file.store(content)
        return formats.Stored(lambda: self.file.load(*place))

    @property
    def columns(self) -> list[str]:
        return list(self._pieces)

    @property
    def empty(self) -> bool:
        return not (len(self) and self._pieces)

    def __len__(self) -> int:
        return len(self.index)

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def __getitem__(self, name: str) -> pd.Series:
        if self._latest is None or self._latest[0] != name:
            self._latest = None  # to make room
            cells = joined(
                [each if isinstance(each, int) else each() for each in self._pieces[name]]
            )
            cells = cells if self._kept is None else cells.iloc[self._kept]
            self._latest = name, cells.set_axis(self.index).rename(name)
        return self._latest[1]

    def put(self, name: str, cells: Any, instead_of: Sequence[str]) -> None:
        """A series may have rows that have since been left out."""
        own = cells if isinstance(cells, pd.Series) else pd.Series(cells, self.index)
        self._pieces[name], self._latest = (
            [self._put_away(name, own.reindex(self._indexes[0]))],
            None,
        )
        for other in instead_of:
            del self._pieces[other]

    def rename(self, columns: dict[str, str]) -> "LongFrame":
        self._pieces = {columns.get(name, name): own for name, own in self._pieces.items()}
        self._latest = None
        return self

    def keep(self, rows: Array) -> None:
        self._kept = np.flatnonzero(rows) if self._kept is None else self._kept[rows]
        self.index, self._latest = self.index[rows], None

    def release(self) -> None:
        """Frees the column that was used last."""
        self._latest = None
