"""The benchmark cases, and one forward and backward pass of each contender on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import peers
from camels_ext.losses import camels_loss, manifold_loss

Inputs = tuple[Tensor | None, Tensor, Tensor, Tensor]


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
    # The kernels' worst case: they see the cancellation, and work the block again in float64.
    "large-rotated": Case(0, 4096, 128, 10, rotated=True),
}
MILLION = Case(0, 1_000_000, 64, 10)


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


CONTENDERS = ("native", "eager", "compiled", "blocks", "by_hand")


def one_pass(contender: str, inputs: Inputs) -> Callable[[], tuple[Tensor, tuple[Tensor, ...]]]:
    functions: dict[str, Callable[..., Tensor]] = {
        "empty": _Empty.apply,
        "native": native,
        "eager": peers.formula,
        "blocks": peers.blocks,
        "by_hand": peers.by_hand,
    }
    if contender == "compiled":
        torch.compiler.reset()
        function = torch.compile(peers.formula, fullgraph=True, dynamic=False)
    elif contender == "compiled-dynamic":  # one compilation serves a whole sweep
        function = torch.compile(peers.formula, fullgraph=True, dynamic=True)
    else:
        function = functions[contender]
    if contender != "native" and inputs[1].dtype != torch.float32:
        function = _in_float32(function)
    leaves = [z for z in inputs[:2] if z is not None]
    on_gpu = inputs[1].is_cuda

    def run() -> tuple[Tensor, tuple[Tensor, ...]]:
        loss = function(*inputs)
        gradients = torch.autograd.grad(loss, leaves)
        if on_gpu:
            torch.cuda.synchronize()
        return loss, gradients

    return run
