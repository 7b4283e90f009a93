"""What the ranks of torch.distributed's default group exchange at a task's end."""

import contextlib
import io
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_T = TypeVar("_T")


def position() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def _as_current(device: torch.device | None) -> contextlib.AbstractContextManager[Any]:
    """NCCL sends objects through the current GPU, which is the first on every rank unless set."""
    accelerator = torch.accelerator.current_accelerator()
    if device is None or accelerator is None or device.type != accelerator.type:
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


def _packed(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _unpacked(packed: bytes, device: torch.device | None) -> Any:
    """A pickled tensor would come back on its sender's GPU. Here it comes on ``device``."""

    def place(storage: Any, origin: str) -> Any:
        return storage if origin == "cpu" or device is None else storage.to(device=device)

    return torch.load(io.BytesIO(packed), map_location=place, weights_only=False)


def gather(action: Callable[[], _T], device: torch.device | None) -> list[_T]:
    """Every rank's result of ``action``. If it raises on one rank, it raises on all.

    ``device`` is the one that this rank computes on.
    """
    rank, ranks = position()
    if ranks == 1:
        return [action()]
    own = b""
    outcomes = [b""] * ranks
    try:
        own = _packed(action())
    finally:
        with _as_current(device):
            dist.all_gather_object(outcomes, own)
    if b"" in outcomes:
        raise RuntimeError(f"end_task failed on rank {outcomes.index(b'')}, and so on rank {rank}")
    return [_unpacked(outcome, device) for outcome in outcomes]


def as_on_rank_0(action: Callable[[], _T], device: torch.device | None) -> _T:
    """Every rank carries ``action`` out, as a sharded model needs, and gets rank 0's result."""
    rank, ranks = position()
    if ranks == 1:
        return action()
    sent = [b""]

    def carry_out() -> None:
        result = action()
        if rank == 0:
            sent[0] = _packed(result)

    gather(carry_out, device)
    with _as_current(device):  # gathering would take room for the result once for each rank
        dist.broadcast_object_list(sent, src=0)
    result: _T = _unpacked(sent[0], device)
    return result


def summed(values: Tensor) -> Tensor:
    """Sums over all ranks. ``values`` may be overwritten."""
    if position()[1] == 1:
        return values
    # However the backend was named, this reads as in "cuda:nccl" or "cpu:gloo,cuda:nccl".
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config().split(",")]
    sent = values if values.device.type in kinds else values.to(kinds[0])
    sent = sent.contiguous()  # as NCCL needs
    dist.all_reduce(sent)
    return sent.to(values.device)
