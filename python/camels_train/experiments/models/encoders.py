"""Our own encoders. Each maps a batch of inputs to raw embeddings."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from camels_train.config.settings import CONVOLUTIONAL, ModelSettings


def build_encoder(settings: ModelSettings, input_shape: Sequence[int]) -> nn.Module:
    if settings.model not in CONVOLUTIONAL:
        return nn.Sequential(
            nn.Flatten(),
            nn.Linear(math.prod(input_shape), settings.hidden_dim),
            nn.ReLU(inplace=True),
            nn.Linear(settings.hidden_dim, settings.latent_dim),
            *([nn.ReLU(inplace=True)] if settings.model == "plain-mlp" else []),
        )
    stages = _dla if settings.model == "dla" else _resnet18
    encoder = nn.Sequential(
        *stages(input_shape[0], settings.width),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8 * settings.width, settings.latent_dim),
    )
    for module in encoder.modules():
        if isinstance(module, nn.Conv2d):  # narrow convolutions are much faster channels-last
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
    return encoder


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    if size == 1 and stride > 1:
        # The same function. On the CPU, the backward pass of torch's strided 1 x 1 convolution
        # crashes on channels-last inputs with few channels.
        return nn.Sequential(nn.AvgPool2d(1, stride), *_convolution(inputs, outputs, size))
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _convolution(inputs, outputs, stride=stride),
            nn.ReLU(inplace=True),
            _convolution(outputs, outputs),
        )
        same_shape = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same_shape else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.body(x) + self.shortcut(x))


def _resnet18(channels: int, width: int) -> list[nn.Module]:
    """He et al. 2016, with the stem that is usual for 32 x 32 images: 3 x 3, and no pooling."""
    layers: list[nn.Module] = [_convolution(channels, width), nn.ReLU(inplace=True)]
    inputs = width
    for stage in range(4):
        outputs = width * 2**stage
        layers += [_Residual(inputs, outputs, 2 if stage else 1), _Residual(outputs, outputs)]
        inputs = outputs
    return layers


class _Tree(nn.Module):
    """Hierarchical aggregation: the last node merges its two blocks with each earlier subtree."""

    def __init__(self, depth: int, inputs: int, outputs: int, stride: int, merges_input: bool):
        super().__init__()
        self.skip = nn.MaxPool2d(stride, ceil_mode=True) if merges_input else None
        self.branches = nn.ModuleList()
        merged = (depth + 1) * outputs + (inputs if merges_input else 0)
        for level in range(depth - 1, 0, -1):
            self.branches.append(_Tree(level, inputs, outputs, stride, merges_input=False))
            inputs, stride = outputs, 1
        self.branches.extend([_Residual(inputs, outputs, stride), _Residual(outputs, outputs)])
        self.root = _convolution(merged, outputs, size=1)

    def forward(self, x: Tensor) -> Tensor:
        merged = [] if self.skip is None else [self.skip(x)]
        for branch in self.branches:
            x = branch(x)
            merged.append(x)
        return torch.relu_(self.root(torch.cat(merged, dim=1)))


def _dla(channels: int, width: int) -> list[nn.Module]:
    """Yu et al. 2018: DLA-34's trees, behind a stem that keeps the full resolution."""
    quarter, half = -(-width // 4), -(-width // 2)
    layers: list[nn.Module] = []
    for inputs, outputs in [(channels, quarter), (quarter, quarter), (quarter, half)]:
        layers += [_convolution(inputs, outputs), nn.ReLU(inplace=True)]
    return [
        *layers,
        _Tree(1, half, width, stride=1, merges_input=False),
        _Tree(2, width, 2 * width, stride=2, merges_input=True),
        _Tree(2, 2 * width, 4 * width, stride=2, merges_input=True),
        _Tree(1, 4 * width, 8 * width, stride=2, merges_input=True),
    ]
