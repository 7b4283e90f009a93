"""Calling a user's encoder."""

from torch import Tensor, nn

from camels_ext import _checks
from camels_ext._native import torch_internals
from camels_ext.memory import _rows


def embed(encoder: nn.Module, x: _rows.Rows) -> Tensor:
    """Bypasses DistributedDataParallel's forward, which talks to the other ranks."""
    inner = torch_internals.uncompiled(encoder)
    wrapped = isinstance(inner, nn.parallel.DistributedDataParallel)
    z: Tensor = (inner.get_submodule("module") if wrapped else encoder)(x)
    _checks.check_embeddings("the encoder's output", z)
    return z
