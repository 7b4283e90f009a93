"""Where a run trains, and what differs between devices."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from camels_ext.backends import native_status
from camels_train.config import Config
from camels_train.errors import UserError
from camels_train.team import ALONE, Team

_GPU_TYPES = {"cuda", "mps"}


def resolve_device(config: Config, team: Team = ALONE) -> torch.device:
    unknown = f"--device must be cpu, cuda or cuda:N, or mps on a Mac, got {config.device!r}."
    try:
        device = torch.device(config.device)
    except RuntimeError as error:
        raise UserError(unknown) from error
    if device.type == "cpu":
        return device
    if device.type not in _GPU_TYPES:
        raise UserError(unknown)
    if team.size > 1:
        if device != torch.device("cuda"):
            raise UserError("With several processes, give --device cuda: each takes its own GPU.")
        device = torch.device("cuda", team.local_rank)
    module = torch.get_device_module(device)
    count = module.device_count() if module.is_available() else 0
    if (device.index or 0) >= count:
        raise UserError(
            f"--device {device} is not there: torch sees {count} GPUs. Use --device cpu, "
            "or see `camels doctor`."
        )
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def describe_backend(config: Config, device: torch.device) -> dict[str, str]:
    status = native_status(device)
    if config.backend == "native" and not status.usable:
        raise UserError(f"--backend native is not available: {status.detail}")
    if config.backend == "reference":
        return {"backend": "reference", "backend_detail": "chosen by --backend"}
    return {"backend": "native" if status.usable else "reference", "backend_detail": status.detail}


def in_float64(tensor: Tensor) -> Tensor:
    """On the tensor's own device, or on the CPU for MPS, which has no float64."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


@contextlib.contextmanager
def deterministic_cudnn() -> Iterator[None]:
    """Otherwise a convolution's gradient may round differently in each run."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


def generator_state(device: torch.device) -> dict[str, Tensor]:
    """The state of a GPU's own generator, under the GPU's type."""
    if device.type == "cpu":
        return {}
    return {device.type: torch.get_device_module(device).get_rng_state(device)}


def restore_generator(device: torch.device, state: dict[str, Tensor]) -> None:
    """A run that has moved to another type of device keeps that one's freshly seeded generator."""
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
