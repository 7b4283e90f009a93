"""Copying a user's module, so that theirs never changes."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_Module = TypeVar("_Module", bound=nn.Module)


@torch.no_grad()  # or a scripted module's copied weights would not be leaves
def copy_of(module: _Module) -> _Module:
    """deepcopy alone refuses lazy buffers, and weights that pruning or weight_norm computed."""
    copies: dict[int, Any] = {}
    for part in module.modules():
        for value in (*vars(part).values(), *part.buffers(recurse=False)):
            if isinstance(value, nn.UninitializedBuffer):
                copies[id(value)] = nn.UninitializedBuffer()
            elif isinstance(value, Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().clone()
    return copy.deepcopy(module, copies)
