"""Where a run trains, and what computes its losses there."""

import torch

from camels_ext.backends import native_status
from camels_train.distributed import ALONE, Ranks
from camels_train.errors import UserError

_GPU_TYPES = {"cuda", "mps"}


def resolve_device(name: str, ranks: Ranks = ALONE) -> torch.device:
    unknown = f"--device must be cpu, cuda or cuda:N, or mps on a Mac, got {name!r}."
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(unknown) from error
    if device.type == "cpu":
        return device
    if device.type not in _GPU_TYPES:
        raise UserError(unknown)
    if ranks.size > 1:
        if device != torch.device("cuda"):
            raise UserError("With several processes, give --device cuda: each takes its own GPU.")
        device = torch.device("cuda", ranks.local_rank)
    module = torch.get_device_module(device)
    count = module.device_count() if module.is_available() else 0
    if (device.index or 0) >= count:
        raise UserError(
            f"--device {device} is not there: torch sees {count} GPUs. Use --device cpu, "
            "or see `camels doctor`."
        )
    return device


def describe_backend(backend: str, device: torch.device) -> dict[str, str]:
    status = native_status(device)
    if backend == "native" and not status.usable:
        raise UserError(f"--backend native is not available: {status.detail}")
    if backend == "reference":
        return {"backend": "reference", "backend_detail": "chosen by --backend"}
    return {"backend": "native" if status.usable else "reference", "backend_detail": status.detail}
