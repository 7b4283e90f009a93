"""Which implementation serves the losses on a device, and why."""

from dataclasses import dataclass

import torch

from camels_ext._native import library

__all__ = ["NativeStatus", "has_bfloat16", "native_status"]


@dataclass(frozen=True)
class NativeStatus:
    """``detail`` names the kernels where they are usable, and otherwise the cause and the cure."""

    built: bool
    usable: bool
    detail: str


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 instructions. Without them, float32 is far faster."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and library.CPU_HAS_BFLOAT16


def native_status(device: torch.device | str = "cpu") -> NativeStatus:
    """Whether ``backend="auto"`` runs the native kernels for tensors on ``device``.

    Example:
        >>> native_status("cpu")  # doctest: +SKIP
        NativeStatus(built=True, usable=True, detail='avx2')
    """
    device = torch.device(device)
    built = library.path(device.type) is not None
    if device.type == "cuda" and library.PROBLEMS["cuda"] is None and not torch.cuda.is_available():
        return NativeStatus(built, False, "torch sees no GPU. Check the driver with nvidia-smi.")
    problem = library.problem(device)
    if problem is not None:
        return NativeStatus(built, False, problem)
    if device.type == "cuda":
        return NativeStatus(built, True, torch.cuda.get_device_name(device))
    return NativeStatus(built, True, torch.ops.camels_ext.select_cpu_isa(""))
