"""Where a run trains, and what computes its losses there."""

import torch

from camels_ext.backends import native_status
from camels_train.config import Config
from camels_train.errors import UserError
from camels_train.team import ALONE, Team


def resolve_device(config: Config, team: Team = ALONE) -> torch.device:
    try:
        device = torch.device(config.device)
    except RuntimeError as error:
        raise UserError(f"--device must be cpu, cuda or cuda:N, got {config.device!r}.") from error
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise UserError(f"--device must be cpu, cuda or cuda:N, got {config.device!r}.")
    if team.size > 1:
        if device.index is not None:
            raise UserError("With several processes, give --device cuda: each takes its own GPU.")
        device = torch.device("cuda", team.local_rank)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise UserError(
            f"--device {device} is not there: torch sees {count} GPUs. Use --device cpu, "
            "or see `camels doctor`."
        )
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


def describe_backend(config: Config, device: torch.device) -> dict[str, str]:
    status = native_status(device)
    if config.backend == "native" and not status.usable:
        raise UserError(f"--backend native is not available: {status.detail}")
    if config.backend == "reference":
        return {"backend": "reference", "backend_detail": "chosen by --backend"}
    return {"backend": "native" if status.usable else "reference", "backend_detail": status.detail}
