"""Copying a step's small tensors to a device, without waiting for the device."""

import torch
from torch import Tensor

__all__ = ["to_device"]

# CUDA may wait in a copy from pageable memory. It keeps pinned memory until the copy has run.
_NEEDS_PINNED_MEMORY = {"cuda"}
# MPS reads the source of a non-blocking copy later, even if it has been freed by then.
_NEEDS_BLOCKING_COPY = {"mps"}


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """``tensor.to(device)``, except that a copy from the CPU does not wait for the device.

    The caller may change or free ``tensor`` at once. For CUDA the values pass through pinned
    memory, which torch keeps for reuse, so this is for batches and indices, not whole data sets.
    A copy to MPS does wait, as does one of a sparse tensor or inside ``torch.compile``.

    Args:
        tensor: Any tensor. It is returned as it is if it is on ``device`` already.
        device: Where it should be.

    Example:
        >>> to_device(torch.arange(3), "cpu")
        tensor([0, 1, 2])
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.device == device:
        return tensor
    kind = torch.device(device).type
    is_upload = tensor.is_cpu and kind != "cpu"
    can_stage = tensor.layout == torch.strided and not torch.compiler.is_compiling()
    if not is_upload or not can_stage or kind in _NEEDS_BLOCKING_COPY:
        return tensor.to(device)
    # pin_memory() would not copy a tensor that is pinned already, which the caller may then change.
    staged = torch.empty_like(tensor, pin_memory=kind in _NEEDS_PINNED_MEMORY).copy_(tensor)
    return staged.to(device, non_blocking=True)
