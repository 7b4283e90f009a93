"""The processes that torchrun starts, or the only one.

Every rank holds the same data, weights and memory, and computes its share of each current batch.
"""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from camels_train.errors import UserError

_T = TypeVar("_T")


@contextlib.contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            "Lost contact with another process. Give the command again, for a run of `camels "
            f"train` with --resume. ({cause})"
        ) from error


def _spread(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def on_leader(self, action: Callable[[], _T]) -> _T:
        """Runs on rank 0 alone. Every rank gets the result, or the error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_leader:
            try:
                outcome[0] = action()
            except UserError as error:
                outcome[1] = error
        with _exchanging():
            dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        result: _T = outcome[0]
        return result

    def gather(self, own: _T) -> list[_T]:
        """What each rank gave."""
        found: list[Any] = [own] * self.size
        if self.size > 1:
            with _exchanging():
                dist.all_gather_object(found, own)
        return found

    def leader_first(self, action: Callable[[], _T]) -> _T:
        """Runs on every rank, but first on rank 0, which may have to download."""
        own: list[_T] = []
        self.on_leader(lambda: own.append(action()))
        return own[0] if own else action()

    def share(self, count: int) -> tuple[slice, float]:
        """This rank's rows of a batch, and their weight. A rank with no rows takes one, at 0."""
        own = len(range(self.rank, count, self.size))
        return slice(self.rank, None, self.size) if own else slice(1), own / count

    def average(self, tensors: Sequence[Tensor], weight: float) -> None:
        """Replaces each tensor by its weighted sum over the ranks, in one exchange."""
        flat = torch.cat([tensor.reshape(-1).float() for tensor in tensors]).mul_(weight)
        with _exchanging():
            dist.all_reduce(flat)
        _spread(flat, tensors)

    def copy_from_leader(self, tensors: Sequence[Tensor]) -> None:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        with _exchanging():
            dist.broadcast(flat, src=0)
        _spread(flat, tensors)


ALONE = Ranks()


def current_ranks() -> Ranks:
    """Those of torch.distributed's default group, once it is initialised."""
    if not (dist.is_available() and dist.is_initialized()):
        return ALONE
    return Ranks(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", "0")))


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    """Under torchrun, has the default group for as long as the block."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ALONE
        return
    # An optimiser would import this later, when its default arguments would keep the group alive.
    # gloo's threads would then outlast the interpreter, and now and then abort a finished run.
    importlib.import_module("torch.distributed.nn")
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    yield current_ranks()
    dist.destroy_process_group()  # not after an error, where NCCL could wait for the others
