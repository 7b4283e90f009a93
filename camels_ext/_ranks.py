"""What the ranks of torch.distributed's default group exchange at a task's end."""

import ctypes
import hashlib
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from camels_ext.memory import _rows

_T = TypeVar("_T")
_Samples = tuple[_rows.Rows, _rows.Rows]


def position() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather(action: Callable[[], _T]) -> list[_T]:
    """Every rank's result of ``action``. If it raises on one rank, it raises on all."""
    rank, ranks = position()
    if ranks == 1:
        return [action()]
    own: list[_T] = []
    outcomes: list[list[_T]] = [[]] * ranks
    try:
        own.append(action())
    finally:
        dist.all_gather_object(outcomes, own)
    if [] in outcomes:
        raise RuntimeError(f"end_task failed on rank {outcomes.index([])}, and so on rank {rank}")
    return [outcome[0] for outcome in outcomes]


def _digests(samples: _Samples) -> list[bytes]:
    fields = _rows.flatten("x", samples[0]) | _rows.flatten("y", samples[1])
    parts = [part.reshape(len(part), -1).contiguous().view(torch.uint8) for part in fields.values()]
    rows = torch.cat(parts, dim=1)
    return [hashlib.sha256(ctypes.string_at(row.data_ptr(), len(row))).digest() for row in rows]


def without_repeats(parts: list[_Samples]) -> list[_Samples]:
    """The ranks' candidates, without those that an earlier rank has too."""
    if len(parts) == 1:
        return parts
    seen: set[bytes] = set()
    distinct = []
    for x, y in parts:
        digests = _digests((x, y))
        is_new = torch.tensor([digest not in seen for digest in digests])
        seen.update(digests)
        distinct.append((_rows.select(x, is_new), _rows.select(y, is_new)))
    return distinct
