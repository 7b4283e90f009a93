"""Getting an encoder, be it ours or a user's, and finding out how it behaves."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from camels_ext.replay import evaluating
from camels_train import seeding
from camels_train.config.settings import ModelSettings
from camels_train.copying import copy_of
from camels_train.errors import UserError, is_out_of_memory
from camels_train.experiments.models.encoders import build_encoder

Backbone = nn.Module | Callable[[], nn.Module]


class Behaviour(NamedTuple):
    width: int
    same_in_eval: bool


def structure_digest(encoder: nn.Module) -> str:
    """Of its layers as it prints them, and of its weights' shapes and whether they are frozen."""
    layers = re.sub(r"0x[0-9a-fA-F]+", "", repr(encoder))  # a function prints its address
    weights = [(tuple(weight.shape), weight.requires_grad) for weight in encoder.parameters()]
    return hashlib.sha256(f"{layers}{weights}".encode()).hexdigest()


def make_encoder(
    settings: ModelSettings, input_shape: Sequence[int], own: Backbone | None
) -> nn.Module:
    if own is None:
        return build_encoder(settings, input_shape)
    made: Any = own if isinstance(own, nn.Module) else own()
    if not isinstance(made, nn.Module):
        raise UserError(f"model() must return a torch.nn.Module, and gave a {type(made).__name__}.")
    # A copy, even of what a function gave, since one module may serve several runs.
    encoder = copy_of(made).float()
    for part in encoder.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            part.sparse = False  # the optimisers and the methods need dense gradients
    # In a model that is in training mode, a part in eval mode was frozen on purpose.
    return encoder if encoder.training else encoder.train()


@torch.no_grad()
def probe(encoder: nn.Module, x: Tensor) -> Behaviour:
    """Calls the encoder in both modes, since no list of layer types would know every dropout."""
    try:
        with evaluating(encoder):
            z = encoder(x.clone())
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"The model failed on a batch of {x.dtype} of shape {tuple(x.shape)}: {error}"
        ) from error
    if not isinstance(z, Tensor) or z.ndim < 2 or len(z) != len(x) or not z.is_floating_point():
        got = f"{z.dtype} of shape {tuple(z.shape)}" if isinstance(z, Tensor) else type(z).__name__
        raise UserError(
            f"The model must map {len(x)} inputs to a tensor of embeddings, and gave {got}."
        )
    buffers = {name: buffer.clone() for name, buffer in encoder.named_buffers()}
    random_state = seeding.global_state(x.device)
    is_same = torch.equal(encoder(x.clone()), z) and seeding.global_state(x.device) == random_state
    for name, buffer in encoder.named_buffers():
        if name in buffers:
            is_same &= torch.equal(buffer, buffers[name])
            buffer.copy_(buffers[name])
    return Behaviour(z[0].numel(), is_same)
