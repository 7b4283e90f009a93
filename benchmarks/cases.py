"""The benchmark cases, and one forward and backward pass of each contender on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import peers
from camels_ext.losses import camels_loss, manifold_loss
from cuda_graphs import Captured

Inputs = tuple[Tensor | None, Tensor, Tensor, Tensor]
Outputs = tuple[Tensor, tuple[Tensor, ...]]  # the loss and its gradients


@dataclass(frozen=True)
class Case:
    current: int  # with none, the case is manifold_loss
    replay: int
    width: int
    tasks: int
    rotated: bool = False

    def inputs(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Inputs:
        """Replayed embeddings that have drifted from their references, with the tasks shuffled."""
        torch.manual_seed(0)
        z_ref = torch.randn(self.replay, self.width)
        z_replay = torch.randn_like(z_ref).mul_(0.1).add_(z_ref)
        if self.rotated:
            z_replay = z_replay @ torch.linalg.qr(torch.randn(self.width, self.width)).Q
        z_current = torch.randn(self.current, self.width).to(device, dtype).requires_grad_()
        return (
            z_current if self.current else None,
            z_replay.to(device, dtype).requires_grad_(),
            z_ref.to(device),
            (torch.randperm(self.replay) % self.tasks).to(device),
        )

    def input_bytes(self) -> int:
        """In float32, with the task ids."""
        return 4 * (self.current + 2 * self.replay) * self.width + 8 * self.replay

    def flops(self) -> tuple[float, float]:
        """Of the cheapest exact form's matrix products, in float32 and in float64."""
        rows, width = self.replay, self.width
        single = 4 * rows * width * min(rows / self.tasks, 2 * width)
        if not self.current:
            return single, 0
        return single + 4 * self.current * rows * width, 2 * rows * rows * width + rows**3 / 3


CASES = {
    "step": Case(128, 32, 64, 5),
    "text": Case(64, 32, 768, 4),
    "wide": Case(512, 256, 512, 10),
    "large": Case(0, 4096, 128, 10),
    # The kernels' worst case: float32 would cancel, so they work in float64.
    "large-rotated": Case(0, 4096, 128, 10, rotated=True),
}
MILLION = Case(0, 1_000_000, 64, 10)
ALL_CASES = CASES | {"million": MILLION}


def native(z_current: Tensor | None, z_replay: Tensor, z_ref: Tensor, task_ids: Tensor) -> Tensor:
    if z_current is None:
        return manifold_loss(z_replay, z_ref, task_ids, backend="native")
    return camels_loss(z_current, z_replay, z_ref, task_ids, backend="native")


class _Empty(torch.autograd.Function):
    """The least that any custom loss costs: one node in the graph, and a tensor for each result."""

    @staticmethod
    def forward(ctx: Any, z_current: Tensor | None, z_replay: Tensor, *_: Tensor) -> Tensor:
        ctx.inputs = z_current, z_replay
        return torch.empty((), device=z_replay.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if z is None else torch.empty_like(z) for z in ctx.inputs), None, None


def _in_float32(peer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The peers must accumulate in float32 too."""
    return lambda z_current, z_replay, *rest: peer(
        None if z_current is None else z_current.float(), z_replay.float(), *rest
    )


CONTENDERS = ("native", "eager", "compiled", "blocks", "by_hand", "cholesky")
# Under a CUDA graph. `eager` and `blocks` are left out: they do the same work in more kernels.
GRAPHED = ("native_graphed", "compiled_graphed", "by_hand_graphed", "cholesky_graphed")


def contenders(case: Case, device: str) -> list[str]:
    if case == MILLION:
        # The formula's m x m matrix would take terabytes. A graph cannot hold the others, which
        # read the tasks' sizes on the host.
        return ["native", "by_hand", *(["blocks"] if device == "cuda" else [])]
    names = [*CONTENDERS, *(GRAPHED if device == "cuda" else ()), "empty"]
    # With no basis to find, `cholesky` is `by_hand`.
    return [name for name in names if case.current or not name.startswith("cholesky")]


def _loss_function(contender: str) -> Callable[..., Tensor]:
    if contender == "compiled":
        return torch.compile(peers.formula, fullgraph=True, dynamic=False)
    if contender == "compiled-dynamic":  # one compilation serves a whole sweep
        return torch.compile(peers.formula, fullgraph=True, dynamic=True)
    functions: dict[str, Callable[..., Tensor]] = {
        "empty": _Empty.apply,
        "native": native,
        "eager": peers.formula,
        "blocks": peers.blocks,
        "by_hand": peers.by_hand,
        "cholesky": peers.cholesky,
    }
    return functions[contender]


def _new_leaf(z: Tensor) -> Tensor:
    return z.detach().requires_grad_()


def one_pass(contender: str, inputs: Inputs) -> Callable[[], Outputs]:
    """Forward and backward. On a GPU it returns when they have finished."""
    z_current, z_replay, z_ref, task_ids = inputs
    # Autograd ties a leaf to the stream of its first use, which would break a later capture.
    z_current, z_replay = None if z_current is None else _new_leaf(z_current), _new_leaf(z_replay)
    leaves = [z for z in (z_current, z_replay) if z is not None]
    function = _loss_function(contender.removesuffix("_graphed"))
    if not contender.startswith("native") and z_replay.dtype != torch.float32:
        function = _in_float32(function)

    def run() -> Outputs:
        loss = function(z_current, z_replay, z_ref, task_ids)
        return loss, torch.autograd.grad(loss, leaves)

    launch = Captured(run) if contender in GRAPHED else run

    def run_and_wait() -> Outputs:
        outputs = launch()
        torch.cuda.synchronize()
        return outputs

    return run_and_wait if z_replay.is_cuda else launch
