"""The benchmark cases on tokens, and one forward and backward pass of each contender on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import token_peers
from camels_ext._native import gram
from camels_ext.losses import anchor_loss, manifold_loss

Inputs = tuple[Tensor, ...]  # z first
CONTENDERS = ("native", "eager", "compiled", "by_hand")


@dataclass(frozen=True)
class TokenCase:
    term: str
    shape: tuple[int, int, int]
    teacher_width: int | None = None
    dtype: torch.dtype = torch.float32

    def inputs(self, device: str = "cpu") -> Inputs:
        """Tokens that have drifted from their references, or from a projection of a teacher's."""
        torch.manual_seed(0)
        samples, tokens, width = self.shape
        z_ref = torch.randn(samples, tokens, self.teacher_width or width)
        z = z_ref[..., :width] + 0.1 * torch.randn(self.shape)
        if self.term == "manifold":
            return z.to(device, self.dtype), z_ref.to(device, self.dtype)
        center, scale = torch.randn(width), 0.5 + torch.rand(width)
        lengths = torch.linspace(tokens / 2, tokens, samples)  # a quarter of the tokens is padding
        mask = torch.arange(tokens) < lengths[:, None]
        z, z_ref = ((center + scale * x).to(self.dtype) for x in (z, z_ref))
        return tuple(x.to(device) for x in (z, z_ref, mask, center, scale))


_MANIFOLD_CASES = {
    "patches": TokenCase("manifold", (8, 256, 384)),
    "many-patches": TokenCase("manifold", (4, 1024, 768)),
    "wide-patches": TokenCase("manifold", (2, 256, 4096)),
    "long": TokenCase("manifold", (1, 4096, 2048)),
    "teacher": TokenCase("manifold", (4, 576, 384), teacher_width=1024),
}
TOKEN_CASES = {
    **_MANIFOLD_CASES,
    **{f"{name}-bf16": replace(c, dtype=torch.bfloat16) for name, c in _MANIFOLD_CASES.items()},
    "anchor-bf16": TokenCase("anchor", (8, 512, 4096), dtype=torch.bfloat16),
}


def _native_manifold(z: Tensor, z_ref: Tensor) -> Tensor:
    return manifold_loss(z, z_ref, backend="native")


def _native_anchor(z: Tensor, z_ref: Tensor, mask: Tensor, center: Tensor, scale: Tensor) -> Tensor:
    return anchor_loss(z, z_ref, mask=mask, center=center, scale=scale, backend="native")


_FUNCTIONS: dict[tuple[str, str], Callable[..., Tensor]] = {
    ("manifold", "native"): _native_manifold,
    ("manifold", "eager"): token_peers.manifold,
    ("manifold", "by_hand"): token_peers.manifold_by_hand,
    ("anchor", "native"): _native_anchor,
    ("anchor", "eager"): token_peers.anchor,
    ("anchor", "by_hand"): token_peers.anchor_by_hand,
}


def _fast_type(z: Tensor) -> torch.dtype:
    """Without instructions for them, bfloat16 products would only make the peers look slow."""
    return z.dtype if z.is_cuda or gram.CPU_HAS_BFLOAT16 else torch.float32


def _loss_function(case: TokenCase, contender: str) -> Callable[..., Tensor]:
    function = _FUNCTIONS[case.term, "eager" if contender == "compiled" else contender]

    def in_fast_type(z: Tensor, z_ref: Tensor) -> Tensor:
        return function(z.to(_fast_type(z)), z_ref.to(_fast_type(z)))

    own = in_fast_type if case.term == "manifold" and contender != "native" else function
    if contender != "compiled":
        return own
    torch.compiler.reset()  # or the cases would count towards one limit on recompiling
    return torch.compile(own, fullgraph=True, dynamic=False)


def _floor(case: TokenCase, inputs: Inputs) -> Callable[[], object]:
    """The bare products, or for the anchor one read of each input and one new tensor."""
    z, z_ref = inputs[:2]
    if case.term == "anchor":
        return lambda: z + z_ref
    z, z_ref = z.to(_fast_type(z)), z_ref.to(_fast_type(z))
    pairs, directions = z.new_empty(*z.shape[:2], z.shape[1]), torch.empty_like(z)

    def products() -> Tensor:
        if case.teacher_width is None:
            torch.bmm(z, z_ref.mT, out=pairs)
        else:
            torch.bmm(z_ref, z_ref.mT, out=pairs).baddbmm_(z, z.mT)
        return torch.bmm(pairs, z, out=directions)

    return products


def token_pass(case: TokenCase, contender: str, inputs: Inputs) -> Callable[[], object]:
    """It returns the loss and its gradient, and on a GPU waits until they are finished."""
    if contender == "floor":
        run = _floor(case, inputs)
    else:
        z, function = inputs[0].detach().requires_grad_(), _loss_function(case, contender)

        def run() -> object:
            loss = function(z, *inputs[1:])
            return loss, torch.autograd.grad(loss, z)[0]

    def run_and_wait() -> object:
        outputs = run()
        torch.cuda.synchronize()
        return outputs

    return run_and_wait if inputs[0].is_cuda else run
