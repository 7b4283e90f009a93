"""Batches of samples: a tensor with a row for each, or a dict of such tensors."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from camels_ext.transfer import to_device

Rows: TypeAlias = Tensor | Mapping[str, Tensor]


def apply(function: Callable[[Tensor], Tensor], rows: Rows) -> Any:
    if isinstance(rows, Tensor):
        return function(rows)
    return {key: function(part) for key, part in rows.items()}


def select(rows: Rows, index: Tensor) -> Any:
    return apply(lambda part: part[to_device(index, part.device)], rows)


def to(rows: Rows, device: torch.device | str | None) -> Any:
    return apply(lambda part: part.to(device), rows)


def send(rows: Rows, device: torch.device) -> Any:
    """Like ``to``, for the few rows of a step, which must not wait for the device."""
    return apply(lambda part: to_device(part, device), rows)


def flatten(name: str, rows: Rows) -> dict[str, Tensor]:
    """Names each tensor: ``name`` itself, or ``name.key`` for those of a dict."""
    if not isinstance(rows, Mapping):
        return {name: rows}
    return {f"{name}.{key}": part for key, part in rows.items()}


def unflatten(name: str, fields: Mapping[str, Tensor]) -> Any:
    if name in fields:
        return fields[name]
    prefix = f"{name}."
    return {key[len(prefix) :]: part for key, part in fields.items() if key.startswith(prefix)}


def count(name: str, rows: Rows, expected: int | None = None) -> int:
    """The number of samples, which every tensor must agree on."""
    if isinstance(rows, Mapping) and not all(isinstance(key, str) for key in rows):
        raise TypeError(f"the keys of {name} must be strings, got {list(rows)}")
    for label, part in flatten(name, rows).items():
        if not isinstance(part, Tensor):
            kinds = "a torch.Tensor" + (" or a dict of them" if label == name else "")
            raise TypeError(f"{label} must be {kinds}, got {type(part).__name__}")
        if part.ndim == 0 or expected not in (None, len(part)):
            wanted = "one row for each sample" + ("" if expected is None else f" ({expected})")
            raise ValueError(f"{label} must have {wanted}, got the shape {tuple(part.shape)}")
        expected = len(part)
    if expected is None:
        raise ValueError(f"{name} must hold at least one tensor")
    return expected


def classes(y: Rows | None, count: int) -> Tensor:
    """Integer labels are classes. Any other kind of target counts as a single class."""
    if isinstance(y, Tensor) and y.ndim == 1 and not y.is_floating_point():
        return y.cpu().long()
    return torch.zeros(count, dtype=torch.int64)
