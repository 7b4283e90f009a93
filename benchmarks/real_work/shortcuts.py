"""Two savings that let the table be rebuilt on two cores. They change only rounding and time."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from camels_train.learner.pretrained.base import PADDING
from torch import Tensor, nn
from torch.nn import functional as F

from camels_train.learner.network import Encoder

_REMEMBERED: dict[tuple[type, bytes], Tensor] = {}


class Remembering(nn.Module):
    """A frozen module that computes each input once in a process, however many runs ask."""

    def __init__(self, frozen: nn.Module) -> None:
        super().__init__()
        self.frozen = frozen

    def forward(self, x: Tensor) -> Tensor:
        rows = x if x.dtype == torch.uint8 else [tokens[tokens != PADDING] for tokens in x]
        keys = [(type(self.frozen), row.numpy().tobytes()) for row in rows]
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
    if len(x) > 1:  # so that each tap is a matrix. One image is tried before the model is saved.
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


@contextlib.contextmanager
def taken() -> Iterator[None]:
    place = Encoder.place

    def place_and_remember(encoder: Encoder, device: torch.device) -> None:
        place(encoder, device)
        if not isinstance(encoder.trunk, nn.Identity):
            encoder.trunk = Remembering(encoder.trunk)

    with (
        mock.patch.object(Encoder, "place", place_and_remember),
        mock.patch.object(nn.Conv2d, "forward", convolve),
    ):
        yield
