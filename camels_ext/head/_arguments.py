"""Checks of what a head is given beside its rows."""

from typing import Any

import torch
from torch import Tensor

from camels_ext import _checks

_MOST_CLASSES = 2**20
_HEAVIEST = 1e60


def check_finite(name: str, values: Tensor) -> None:
    if not (is_finite := values.isfinite().all(dim=1)).all():
        raise ValueError(f"row {int(is_finite.int().argmin())} of {name} is not finite")


def _found(name: str, y: Tensor, z: Tensor) -> str:
    if not isinstance(y, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(y).__name__}")
    return f"got {y.dtype} of shape {tuple(y.shape)} for {len(z)} rows"


def classes(name: str, y: Tensor, z: Tensor, lowest: int) -> Tensor:
    found = _found(name, y, z)
    if y.shape != z.shape[:1] or y.is_floating_point():
        raise ValueError(
            f'{name} must hold an integer for each row, or target be "numbers": {found}'
        )
    if len(y) and not lowest <= int(y.min()) <= int(y.max()) < _MOST_CLASSES:
        raise ValueError(f"{name} must number the classes from 0 to at most {_MOST_CLASSES - 1}")
    return y.to(z.device, torch.int64)


def tags(name: str, y: Tensor, z: Tensor) -> Tensor:
    found = _found(name, y, z)
    if y.ndim != 2 or len(y) != len(z) or y.shape[1] == 0 or not ((y == 0) | (y == 1)).all():
        raise ValueError(f"{name} must hold 0 or 1 in the shape (rows, tags): {found}")
    return y.to(z.device, torch.bool)


def parts(given: Any, in_features: int, random_features: int) -> list[int]:
    widths = [_checks.check_integer("each of parts", each, minimum=1) for each in given]
    if widths and sum(widths) != in_features:
        raise ValueError(f"parts must add up to in_features, {in_features}, got {widths}")
    if len(widths) > random_features:
        raise ValueError(f"random_features must be at least the number of parts, {len(widths)}")
    return widths


def numbers(name: str, y: Tensor, z: Tensor, outputs: int | None) -> Tensor:
    found = _found(name, y, z)
    if y.ndim not in (1, 2) or len(y) != len(z):
        raise ValueError(f"{name} must have the shape (rows,) or (rows, outputs): {found}")
    y = (y[:, None] if y.ndim == 1 else y).to(z.device, torch.float64)
    if outputs not in (None, y.shape[1]):
        raise ValueError(f"{name} must have {outputs} outputs, as before: {found}")
    check_finite(name, y)
    return y


def mask(held_out: Any, z: Tensor) -> Tensor:
    held_out = torch.as_tensor(held_out)
    if held_out.dtype != torch.bool or held_out.shape != z.shape[:1]:
        raise ValueError(f"held_out must hold a boolean for each of the {len(z)} rows")
    found: Tensor = held_out.to(z.device)
    return found


def weights(given: Any, z: Tensor) -> Tensor:
    if given is None:
        return torch.ones(len(z), dtype=torch.float64, device=z.device)
    found = torch.as_tensor(given, dtype=torch.float64).to(z.device)
    if found.shape != z.shape[:1]:
        raise ValueError(f"weights must hold a number for each of the {len(z)} rows")
    if not (is_fit := (found >= 0) & (found < _HEAVIEST)).all():
        row = int(is_fit.int().argmin())
        raise ValueError(f"weights[{row}] must be from 0 to {_HEAVIEST:g}, got {float(found[row])}")
    return found
