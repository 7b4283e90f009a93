"""What the ranks of torch.distributed's default group exchange at a task's end."""

import ctypes
import hashlib
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from camels_ext import _rows

_T = TypeVar("_T")
_Samples = tuple[_rows.Rows, _rows.Rows]


def position() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def from_all(value: _T) -> list[_T]:
    ranks = position()[1]
    values = [value] * ranks
    if ranks > 1:
        dist.all_gather_object(values, value)
    return values


def leaders_generator(state: dict[str, Any]) -> dict[str, Any]:
    """A memory's state with rank 0's random numbers, which uneven steps will have moved apart."""
    return state | from_all({key: state[key] for key in ("generator", "planned")})[0]


def _digests(samples: _Samples) -> list[bytes]:
    fields = _rows.flatten("x", samples[0]) | _rows.flatten("y", samples[1])
    parts = [part.reshape(len(part), -1).contiguous().view(torch.uint8) for part in fields.values()]
    rows = torch.cat(parts, dim=1)
    return [hashlib.sha256(ctypes.string_at(row.data_ptr(), len(row))).digest() for row in rows]


def pool(own: _Samples | None) -> list[_Samples]:
    """Every rank's candidates, without those that an earlier rank has too."""
    alone = position()[1] == 1
    if own is not None and not alone:
        own = _rows.to(own[0], "cpu"), _rows.to(own[1], "cpu")
    parts = [part for part in from_all(own) if part is not None]
    if alone:
        return parts
    seen: set[bytes] = set()
    distinct = []
    for x, y in parts:
        digests = _digests((x, y))
        is_new = torch.tensor([digest not in seen for digest in digests])
        seen.update(digests)
        distinct.append((_rows.select(x, is_new), _rows.select(y, is_new)))
    return distinct
