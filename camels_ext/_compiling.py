"""Keeping bookkeeping out of torch.compile's graphs."""

from collections.abc import Callable
from typing import TypeVar

import torch

_T = TypeVar("_T")


def untraced(function: Callable[..., _T]) -> Callable[..., _T]:
    # As a decorator, torch.compiler.disable would make every import load the compiler.
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
