"""What the trainer needs of a pretrained encoder."""

import abc
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_train.data import InputFormat

PADDING = -1  # in rows of token ids


def _outermost_lists(module: nn.Module) -> Iterator[nn.Sequential | nn.ModuleList]:
    for child in module.children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield child
        else:
            yield from _outermost_lists(child)


class Pretrained(nn.Module, abc.ABC):
    """Maps inputs, as they are held, to embeddings."""

    model: Any

    @abc.abstractmethod
    def save(self, folder: Path) -> None:
        """In its library's own format, so that `open_backbone` takes the folder."""

    def _body(self) -> nn.Module:
        body: nn.Module = self.model
        return body

    def last_stage(self) -> dict[str, nn.Parameter]:
        """What adapting trains: a ResNet's last stage, or the last quarter of blocks."""
        largest = max(
            _outermost_lists(self._body()),
            key=lambda layers: sum(weight.numel() for weight in layers.parameters()),
            default=nn.ModuleList([self._body()]),
        )
        layers = list(largest)
        last = layers[-math.ceil(len(layers) / 4) :] if len(layers) >= 4 else layers
        chosen = {id(weight) for layer in last for weight in layer.parameters()}
        return {name: weight for name, weight in self.named_parameters() if id(weight) in chosen}

    def split(self) -> tuple[nn.Module, nn.Module]:
        """A trunk that adapting leaves alone, so that it need run only once, and the rest."""
        return nn.Identity(), self


class TextEncoder(Pretrained):
    @abc.abstractmethod
    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """A row of ids for each text, filled up with `PADDING` on the right."""

    @abc.abstractmethod
    def of_tokens(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def description(self) -> dict[str, Any]:
        """What a server needs in order to tokenise alike."""

    def forward(self, tokens: Tensor) -> Tensor:
        is_token = tokens != PADDING
        if not torch.compiler.is_exporting():
            longest = max(int(is_token.sum(dim=1).max()), 1)
            tokens, is_token = tokens[:, :longest], is_token[:, :longest]
        return self.of_tokens(tokens.long(), is_token.long())


class Pixels(nn.Module):
    """From images as they are held to what a network was trained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, size: Sequence[int], mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.size = tuple(size)
        self.white = 255.0
        for name, values in [("mean", mean), ("std", std)]:
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        x = images.float() / self.white
        if x.shape[2:] != self.size:  # arrays keep their own size, and files come resized
            x = F.interpolate(x, self.size, mode="bilinear", antialias=x.shape[2] > self.size[0])
        x = (x.expand(-1, 3, -1, -1) - self.mean) / self.std
        return x.contiguous(memory_format=torch.channels_last)


class ImageEncoder(Pretrained):
    """``files`` is the format that image files are decoded to."""

    pixels: Pixels
    files: InputFormat
