"""Which implementation serves the losses on a device, and why."""

from dataclasses import dataclass

import torch

from camels_ext import _library

__all__ = ["NativeStatus", "native_status"]


@dataclass(frozen=True)
class NativeStatus:
    """``detail`` names the kernels where they are usable, and otherwise the cause and the cure."""

    usable: bool
    detail: str


def native_status(device: torch.device | str = "cpu") -> NativeStatus:
    """Whether ``backend="auto"`` runs the native kernels for tensors on ``device``.

    Example:
        >>> native_status("cpu")  # doctest: +SKIP
        NativeStatus(usable=True, detail='avx2')
    """
    problem = _library.problem(torch.device(device).type)
    if problem is not None:
        return NativeStatus(False, problem)
    return NativeStatus(True, torch.ops.camels_ext.select_cpu_isa(""))
