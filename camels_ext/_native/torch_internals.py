"""Every use of torch's private names. Check these first when a new torch is released."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def version(tensor: Tensor) -> int:
    """Grows with each change in place. Tensors from inference mode keep no such count."""
    return 0 if tensor.is_inference() else tensor._version


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply``, without the Python wrapper that serves torch.func."""
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = base.apply
    return apply


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that was given to torch.compile, or any other as it is."""
    return getattr(module, "_orig_mod", module)
