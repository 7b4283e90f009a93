"""Layers that are mixtures of experts with Gaussian weights, for `hvcl`."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_ext.transfer import to_device

_FIRST_SPREAD = 0.1  # of an expert's weights, over their size


class Mixture(nn.Module):
    """Stands in for a linear layer or a convolution. A gate sends each input to one expert.

    Attributes:
        weight: The experts' means, one after another along the output axis.
        log_spread: The logarithm of the deviation, which one output's weights share.
        size: The root mean square of the weights that the layer came with.
    """

    size: Tensor

    def __init__(self, layer: nn.Linear | nn.Conv2d, experts: int) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self.experts, self.out_features = experts, len(weight)
        self._window: dict[str, Any] = {}  # stays empty for a linear layer
        if isinstance(layer, nn.Conv2d):
            self._window = {
                name: getattr(layer, name) for name in ("stride", "padding", "dilation")
            }
        size = float(weight.square().mean().sqrt()) or weight[0].numel() ** -0.5
        self.register_buffer("size", torch.tensor(size))
        self.log_spread = nn.Parameter(
            torch.full((experts * len(weight),), math.log(_FIRST_SPREAD * size))
        )
        # Each expert starts near the layer, so a pretrained one keeps its function.
        stacked = torch.cat([weight] * experts)
        self.weight = nn.Parameter(stacked + _FIRST_SPREAD * size * torch.randn(stacked.shape))
        self.bias = None if layer.bias is None else nn.Parameter(layer.bias.data.repeat(experts))
        self.gate = nn.Linear(weight.shape[1], experts)

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if self.training:
            # Drawn on the CPU, so that a seed gives the same weights on every device.
            noise = to_device(torch.randn(weight.shape), weight.device)
            weight = weight + self.log_spread.exp().view(-1, *[1] * (weight.ndim - 1)) * noise
        # Every expert runs on every input: sorting the inputs would wait for the device.
        if not self._window:
            shares = self._choose(x)
            outputs = F.linear(x, weight, self.bias).chunk(self.experts, dim=-1)
        else:
            shares = self._choose(x.mean(dim=(2, 3)))[:, None, None]
            outputs = F.conv2d(x, weight, self.bias, **self._window).chunk(self.experts, dim=1)
        first, *others = (out * shares[..., i, None] for i, out in enumerate(outputs))
        return sum(others, first)

    def _choose(self, features: Tensor) -> Tensor:
        """One-hot rows, with the gradient of the gate's probabilities."""
        chances: Tensor = self.gate(features).softmax(dim=-1)
        numbers = torch.arange(self.experts, device=features.device)
        return (chances - chances.detach()) + (chances.argmax(dim=-1, keepdim=True) == numbers)


def _is_plain(layer: nn.Module) -> bool:
    """Frozen, lazy, pruned and grouped layers are not."""
    is_convolution = type(layer) is nn.Conv2d and (layer.groups, layer.padding_mode) == (1, "zeros")
    if not is_convolution and type(layer) is not nn.Linear:
        return False
    return isinstance(layer.weight, nn.Parameter) and layer.weight.requires_grad


def with_mixtures(module: nn.Module, experts: int) -> nn.Module:
    """Moves it to the CPU, and replaces its plain layers. Use what it returns."""
    holder = nn.Sequential(module).cpu()
    owners = Counter(id(w) for part in holder.modules() for w in part.parameters(recurse=False))
    made: dict[nn.Module, Mixture] = {}  # a layer that is used twice stays shared
    for name, layer in list(holder.named_modules(remove_duplicate=False)):
        if not isinstance(layer, nn.Linear | nn.Conv2d) or not _is_plain(layer):
            continue
        if owners[id(layer.weight)] == 1:  # tied weights stay tied
            if layer not in made:
                made[layer] = Mixture(layer, experts).train(layer.training)
            holder.set_submodule(name, made[layer])
    return holder[0]
