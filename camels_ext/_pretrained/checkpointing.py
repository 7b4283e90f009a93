"""Hugging Face's gradient checkpointing is off in eval mode, in which samples are replayed."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from camels_ext.replay import evaluating


def checkpointed_layers(encoder: nn.Module) -> list[nn.Module]:
    """The layers for which Hugging Face's gradient checkpointing is on."""
    flagged = [part for part in encoder.modules() if vars(part).get("gradient_checkpointing")]
    inner = set(flagged)
    return [part for part in flagged if inner.isdisjoint(list(part.modules())[1:])]


@contextlib.contextmanager
def checkpointing(layers: list[nn.Module]) -> Iterator[None]:
    """Checkpoints the layers for a block, in eval mode."""

    def forward(layer: nn.Module, own: Any, *args: Any, **kwargs: Any) -> Any:
        def evaluated(*args: Any) -> Any:
            with evaluating(layer):  # also when backward runs it again
                return own(*args, **kwargs)

        return checkpoint(evaluated, *args, use_reentrant=False)

    replaced = {layer: vars(layer).get("forward") for layer in layers}
    for layer in layers:
        vars(layer)["forward"] = functools.partial(forward, layer, layer.forward)
    try:
        yield
    finally:
        for layer, before in replaced.items():
            del vars(layer)["forward"]
            if before is not None:  # such as Accelerate's hook for a model on several devices
                vars(layer)["forward"] = before
