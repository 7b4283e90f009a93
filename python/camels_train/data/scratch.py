"""Arrays and lists that are too large for memory, in temporary files.

Those files have no name, so nothing of them is left however the process ends.
"""

import math
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, Generic, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from camels_train.errors import UserError

Array = NDArray[Any]
_T = TypeVar("_T")

MOST_IN_MEMORY = 2**25  # bytes of one array
BLOCK_BYTES = 2**23
_SPAN_BYTES = 2**19  # rows that lie this near are read together


class File:
    """Has no position, so threads may share it. It is closed once nothing refers to it."""

    def __init__(self, opened: IO[bytes] | None = None) -> None:
        """By default it is a new temporary one."""
        try:
            self._file = opened or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _no_room(error) from error
        weakref.finalize(self, self._file.close)
        self._end = 0

    def reserve(self, size: int) -> int:
        """Gives the offset of that many further bytes."""
        self._end += size
        return self._end - size

    def write(self, offset: int, content: Any) -> None:
        left = memoryview(content)
        try:
            while left:
                written = os.pwrite(self._file.fileno(), left, offset)
                left, offset = left[written:], offset + written
        except OSError as error:
            raise _no_room(error) from error

    def read_into(self, offset: int, buffer: Any) -> None:
        left = memoryview(buffer)
        while left:
            if not (count := os.preadv(self._file.fileno(), [left], offset)):
                raise UserError(f"{self._file.name} became shorter while it was read.")
            left, offset = left[count:], offset + count

    def store(self, value: Any) -> tuple[int, int]:
        """Gives the offset and the size that `load` takes."""
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self.write(offset := self.reserve(len(content)), content)
        return offset, len(content)

    def load(self, offset: int, size: int) -> Any:
        self.read_into(offset, content := bytearray(size))
        return pickle.loads(content)  # which this process wrote


def _no_room(error: OSError) -> UserError:
    return UserError(
        f"Could not write a temporary file in {tempfile.tempdir or 'any folder'} "
        f"({error.strerror}). Large data passes through there. TMPDIR names another folder."
    )


class DiskArray:
    """Its rows are read and written by a slice, or by an array of their numbers."""

    def __init__(self, file: File, offset: int, shape: Sequence[int], dtype: DTypeLike) -> None:
        self._file, self._offset = file, offset
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.ndim, self.size = len(shape), math.prod(shape)
        self._row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self.nbytes = len(self) * self._row_bytes

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: DTypeLike, file: File | None = None) -> "DiskArray":
        file = file or File()
        return cls(file, file.reserve(math.prod(shape) * np.dtype(dtype).itemsize), shape, dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def _span(self, start: int, stop: int) -> Array:
        found = np.empty((stop - start, *self.shape[1:]), self.dtype)
        self._file.read_into(self._offset + start * self._row_bytes, _as_bytes(found))
        return found

    def __getitem__(self, rows: slice | Array) -> Array:
        if isinstance(rows, slice):
            start, stop, step = rows.indices(len(self))
            if step == 1:
                return self._span(start, max(start, stop))
            rows = np.arange(start, stop, step)
        found = np.empty((len(rows), *self.shape[1:]), self.dtype)
        order = rows.argsort(kind="stable")
        spans = rows[order] // max(_SPAN_BYTES // self._row_bytes, 1)
        for places in filter(len, np.split(order, np.flatnonzero(np.diff(spans)) + 1)):
            first, last = int(rows[places[0]]), int(rows[places[-1]])
            found[places] = self._span(first, last + 1)[rows[places] - first]
        return found

    def __setitem__(self, rows: slice | Array, values: Array) -> None:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        values = np.ascontiguousarray(values, self.dtype)
        breaks = np.flatnonzero(np.diff(rows) != 1) + 1
        for run, own in zip(np.split(rows, breaks), np.split(values, breaks), strict=True):
            if len(run):
                self._file.write(self._offset + int(run[0]) * self._row_bytes, _as_bytes(own))


def _as_bytes(values: Array) -> Array:
    return values.reshape(-1).view(np.uint8)


AnyArray = Array | DiskArray


def empty(shape: Sequence[int], dtype: DTypeLike, most_in_memory: int | None = None) -> AnyArray:
    """In memory, unless it has more bytes than that."""
    most = MOST_IN_MEMORY if most_in_memory is None else most_in_memory
    is_small = math.prod(shape) * np.dtype(dtype).itemsize <= most
    return np.empty(shape, dtype) if is_small else DiskArray.empty(shape, dtype)


def blocks(shape: Sequence[int]) -> Iterator[slice]:
    """All rows of an array, in parts that are small even as float64."""
    size = max(BLOCK_BYTES // (8 * max(math.prod(shape[1:]), 1)), 1)
    return (slice(start, min(start + size, shape[0])) for start in range(0, shape[0], size))


def taken(x: AnyArray, rows: Array) -> AnyArray:
    """``x[rows]``, in a file if that is large."""
    found = empty((len(rows), *x.shape[1:]), x.dtype)
    for block in blocks(found.shape):
        found[block] = x[rows[block]]
    return found


class Computed(Sequence[_T], Generic[_T]):
    """A list whose entries are made as they are asked for."""

    def __init__(self, count: int, entry: Callable[[int], _T]) -> None:
        self._rows, self._entry = range(count), entry

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, rows: int) -> _T: ...
    @overload
    def __getitem__(self, rows: slice) -> list[_T]: ...
    def __getitem__(self, rows: int | slice) -> _T | list[_T]:
        if isinstance(rows, slice):
            return list(map(self._entry, self._rows[rows]))
        return self._entry(self._rows[rows])

    def __iter__(self) -> Iterator[_T]:
        return map(self._entry, self._rows)


def chosen(entries: Sequence[_T], rows: Array) -> Sequence[_T]:
    """Those entries. It reads none that are in a file."""
    if isinstance(entries, Computed):
        return Computed(len(rows), lambda row: entries[int(rows[row])])
    return [entries[row] for row in rows.tolist()]


def stored(entries: Iterable[_T], file: File) -> Computed[_T]:
    places = np.fromiter(map(file.store, entries), (np.int64, 2))
    return Computed(len(places), lambda row: file.load(*places[row].tolist()))
