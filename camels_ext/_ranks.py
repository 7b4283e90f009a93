"""What the ranks of torch.distributed's default group exchange at a task's end."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

_T = TypeVar("_T")


def position() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather(action: Callable[[], _T]) -> list[_T]:
    """Every rank's result of ``action``. If it raises on one rank, it raises on all."""
    rank, ranks = position()
    if ranks == 1:
        return [action()]
    own: list[_T] = []
    outcomes: list[list[_T]] = [[]] * ranks
    try:
        own.append(action())
    finally:
        dist.all_gather_object(outcomes, own)
    failed = [index for index, outcome in enumerate(outcomes) if not outcome]
    if failed:
        raise RuntimeError(f"end_task failed on rank {failed[0]}, and so on rank {rank}")
    return [outcome[0] for outcome in outcomes]


def summed(values: Tensor) -> Tensor:
    """Sums over all ranks. ``values`` may be overwritten."""
    if position()[1] == 1:
        return values
    # NCCL takes only tensors on the GPU.
    sent = values.cuda() if dist.get_backend() == "nccl" else values
    dist.all_reduce(sent)
    return sent.to(values.device)


def as_on_rank_0(action: Callable[[], _T]) -> _T:
    """Every rank carries ``action`` out, as a sharded model needs, and gets rank 0's result."""

    def kept_on_rank_0() -> list[_T]:
        result = action()
        return [result] if position()[0] == 0 else []

    return gather(kept_on_rank_0)[0][0]
