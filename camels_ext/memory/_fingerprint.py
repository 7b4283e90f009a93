"""A 64-bit hash of each sample, computed on its device. Integer arithmetic wraps around."""

import hashlib
import pickle
from typing import Any

import torch
from torch import Tensor

from camels_ext._native.torch_internals import pytree
from camels_ext.memory import _rows, _table
from camels_ext.memory._padding import Padding
from camels_ext.transfer import to_device

_WORDS = {1: torch.int8, 2: torch.int16}
_CHUNK_WORDS = 2**18
_ODD = 0x5851F42D4C957F2D


def scrambled(numbers: Tensor) -> Tensor:
    """Integers that look random, however regular ``numbers`` are."""
    for _ in range(3):
        numbers = (numbers + 1) * _ODD
        numbers = numbers ^ ((numbers >> 32) & 0xFFFFFFFF)
    return numbers


def _of_tensor(rows: Tensor) -> Tensor:
    """Hashes each row. Zeros at a row's end leave its hash as it is."""
    flat = rows.reshape(len(rows), -1).contiguous()
    words = flat.view(_WORDS.get(flat.itemsize, torch.int32))
    weights = scrambled(torch.arange(words.shape[1], device=words.device)) | 1
    chunks = words.split(max(_CHUNK_WORDS // max(words.shape[1], 1), 1))
    return torch.cat([chunk.long().mul_(weights).sum(dim=1) for chunk in chunks])


def _of_item(item: Any) -> int:
    digest = hashlib.blake2b(digest_size=7)
    for leaf in pytree.tree_leaves(item):
        digest.update(
            pickle.dumps(_of_tensor(leaf[None]).item() if torch.is_tensor(leaf) else leaf)
        )
    return int.from_bytes(digest.digest())


def _of_column(name: str, column: _rows.Column, padding: Padding) -> Tensor:
    if isinstance(column, list):
        return torch.tensor([_of_item(item) for item in column])
    if column.ndim > 1:  # a sample is the same however much padding its batch gave it
        if fill := padding.value(name, column):
            column = column.masked_fill(column == fill, 0)
        if padding.is_left:
            column = column.flip(1)
    return _of_tensor(column)


def of_rows(samples: _rows.Samples, padding: Padding, salt: int) -> Tensor:
    keys = torch.full_like(samples.tensor("groups"), salt)
    size = _table.chunk_rows(samples)
    for start in range(0, len(samples), size):
        part = keys[start : start + size]
        for name, column in sorted(samples.slice(start, start + size).columns.items()):
            part.copy_(scrambled(part + to_device(_of_column(name, column, padding), part.device)))
    return keys
