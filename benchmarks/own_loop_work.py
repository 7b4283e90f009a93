"""The pairs of net and data set that `own_loop.py` measures, and how each is trained."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import own_loop_data as data
from camels_train.experiments.augment import crop_and_flip

WIDTH = 128


def _scaled(images: Tensor) -> Tensor:
    return ((images / 255 - 0.45) / 0.225).contiguous(memory_format=torch.channels_last)


def two_convolutions() -> nn.Module:
    layers: list[nn.Module] = []
    for narrow, wide in [(1, 8), (8, 16)]:
        convolution = nn.Conv2d(narrow, wide, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(wide), nn.ReLU(), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(784, WIDTH), nn.ReLU(), nn.Dropout(0.3))
    return net.to(memory_format=torch.channels_last)


class ConvNet(nn.Sequential):
    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for narrow, wide in [(3, 16), (16, 32), (32, 64), (64, 128)]:
            convolution = nn.Conv2d(narrow, wide, 3, padding=1, bias=False)
            layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(wide), nn.ReLU()]
        super().__init__(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(512, WIDTH))

    def forward(self, images: Tensor) -> Tensor:
        z: Tensor = super().forward(_scaled(images))  # type: ignore[no-untyped-call]
        return z


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, WIDTH), nn.ReLU())


def bag_of_words() -> nn.Module:
    words = nn.EmbeddingBag(data.WORDS, 64, padding_idx=0)
    nn.init.normal_(words.weight, std=0.1)
    return nn.Sequential(words, nn.Dropout(0.2), nn.Linear(64, WIDTH), nn.Tanh())


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = super().forward(x)  # type: ignore[no-untyped-call]
        return x + change


def residual_net() -> nn.Module:
    layers: list[nn.Module] = []
    for narrow, wide, stride in [(3, 24, 4), (24, 48, 2)]:
        reduce = nn.Conv2d(narrow, wide, stride, stride)
        layers += [reduce, nn.GroupNorm(4, wide), nn.ReLU(), _Residual(wide)]
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, WIDTH), nn.ReLU()
    return nn.Sequential(*layers, *pooled)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(data.WORDS, 48, padding_idx=0)
        nn.init.normal_(self.words.weight, std=0.1)
        self.places = nn.Parameter(torch.zeros(20, 48))
        self.layer = nn.TransformerEncoderLayer(48, 2, 96, dropout=0.1, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        is_word = (ids != 0)[..., None]
        states: Tensor = self.layer(self.words(ids) + self.places, src_key_padding_mask=ids == 0)
        return (states * is_word).sum(dim=1) / is_word.sum(dim=1)


def _as_product(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """The same convolution. For a 2 x 2 output, a CPU runs it twice as fast in this form."""
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    patches = padded.unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, 5).flatten(3)
    return F.linear(patches, layer.weight.permute(0, 2, 3, 1).flatten(1)).permute(0, 3, 1, 2)


def _resnet() -> Any:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True)


def last_block() -> nn.Module:
    block = _resnet().layer4[1].to(memory_format=torch.channels_last)
    for layer in (block.conv1, block.conv2):
        vars(layer)["forward"] = functools.partial(_as_product, layer)
    return nn.Sequential(block, nn.AdaptiveAvgPool2d(1), nn.Flatten())


@torch.no_grad()
def _before_last_block(root: Path) -> data.Data:
    """The rest of ResNet-18 is frozen, so its output at 64 pixels is computed once."""
    resnet = _resnet().eval()
    trunk = nn.Sequential(*list(resnet.children())[:7], resnet.layer4[0])

    def features(images: Tensor) -> Tensor:
        enlarged = F.interpolate(_scaled(images), scale_factor=2, mode="bilinear")
        found: Tensor = trunk(enlarged)
        return found

    parts = data.cifar100(root)
    return data.Data(*(data.Part(torch.cat([*map(features, x.split(64))]), y) for x, y in parts))


class Work(NamedTuple):
    load: Callable[[Path], data.Data]
    encoder: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    rate: float
    epochs: int
    capacity: int
    width: int = WIDTH
    decays: bool = False  # whether the rate falls along a cosine in each task
    augment: Callable[[Tensor], Tensor] | None = None


_ADAM = functools.partial(torch.optim.Adam, fused=True)
_ADAMW = functools.partial(torch.optim.AdamW, fused=True)
_SGD = functools.partial(torch.optim.SGD, momentum=0.9)

WORK = {
    "fashion": Work(data.fashion_mnist, two_convolutions, _ADAM, 1e-3, 3, 300),
    "cifar10": Work(data.cifar10, ConvNet, _ADAM, 2e-3, 2, 200, decays=True, augment=crop_and_flip),
    "cifar100": Work(_before_last_block, last_block, _ADAM, 3e-3, 2, 200, width=512, decays=True),
    "letter": Work(data.letter, mlp, _SGD, 0.03, 10, 250),
    "clinc150": Work(data.clinc150, bag_of_words, _ADAM, 5e-3, 2, 750),
    # These two were first run after the defaults were frozen.
    "eurosat": Work(data.eurosat, residual_net, _SGD, 0.02, 3, 200, decays=True),
    "banking77": Work(data.banking77, Transformer, _ADAMW, 3e-3, 3, 250, width=48),
}
