"""Savings that let the table be rebuilt on two cores. They change only rounding and time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_train.learner.inputs.text import PADDING
from camels_train.learner.inputs.timm_images import TimmImages
from camels_train.learner.network import Network

_REMEMBERED: dict[tuple[str, bytes], Tensor] = {}


class Remembering(nn.Module):
    """A frozen module that computes each input once in a process, however many runs ask."""

    def __init__(self, frozen: nn.Module, name: str) -> None:
        """Modules of one ``name`` give the same results."""
        super().__init__()
        self.frozen, self._name = frozen, name

    def forward(self, x: Tensor) -> Tensor:
        rows = x if x.dtype == torch.uint8 else [tokens[tokens != PADDING] for tokens in x]
        keys = [(self._name, row.numpy().tobytes()) for row in rows]
        if new := [place for place, key in enumerate(keys) if key not in _REMEMBERED]:
            _REMEMBERED.update(
                zip((keys[place] for place in new), self.frozen(x[new]), strict=True)
            )
        return torch.stack([_REMEMBERED[key] for key in keys])


def convolve(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """Where the result has 2 x 2 pixels, most of a 3 x 3 kernel meets padding. That is skipped."""
    stride, side = layer.stride[0], x.shape[2]
    if (layer.kernel_size, layer.padding, side) != (
        (3, 3),
        (1, 1),
        2 * stride,
    ) or layer.bias is not None:
        return F.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding)
    # So that each tap is a matrix.
    layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    taps = layer.weight.permute(0, 2, 3, 1).flatten(1, 2).unbind(1)
    pixels = x.permute(2, 3, 0, 1).contiguous().flatten(0, 1).unbind()
    sums: list[Any] = [0] * 4
    for number, tap in enumerate(taps):
        places = [
            (row * stride + number // 3 - 1, column * stride + number % 3 - 1)
            for row in (0, 1)
            for column in (0, 1)
        ]
        met = {
            out: r * side + c
            for out, (r, c) in enumerate(places)
            if min(r, c) >= 0 and max(r, c) < side
        }
        products = F.linear(torch.cat([pixels[place] for place in met.values()]), tap)
        for out, product in zip(met, products.split(len(x)), strict=True):
            sums[out] = sums[out] + product
    return torch.stack(sums, dim=1).view(len(x), 2, 2, -1).permute(0, 3, 1, 2)


class _Linear(torch.autograd.Function):
    """By oneDNN, which on an AMD processor is up to three times as fast as torch's default."""

    @staticmethod
    def times_transposed(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, "none", [], "")
        return y

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _Linear.times_transposed(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        return (
            _Linear.times_transposed(gradient, weight.T),
            _Linear.times_transposed(rows.T, x.flatten(0, -2).T),
            rows.sum(dim=0) if ctx.needs_input_grad[2] else None,
        )


def linear(layer: nn.Linear, x: Tensor) -> Tensor:
    y: Tensor = _Linear.apply(x, layer.weight, layer.bias)
    return y


def fast_linear_layers() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(nn.Linear, "forward", linear)


@contextlib.contextmanager
def taken() -> Iterator[None]:
    build, save = Network.__init__, TimmImages.save

    def build_and_remember(network: Network, *arguments: Any) -> None:
        build(network, *arguments)
        if network.encoder.name and not isinstance(network.trunk, nn.Identity):
            network.trunk = Remembering(
                network.trunk, f"{type(network.trunk)} {network.encoder.layers}"
            )

    def save_in_the_usual_order(images: TimmImages, folder: Path) -> None:
        save(images.to(memory_format=torch.contiguous_format), folder)

    with (
        mock.patch.object(Network, "__init__", build_and_remember),
        mock.patch.object(TimmImages, "save", save_in_the_usual_order),
        mock.patch.object(nn.Conv2d, "forward", convolve),
        fast_linear_layers(),
    ):
        yield
