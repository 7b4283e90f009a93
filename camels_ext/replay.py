"""Parts of a step with replay, which `Rehearsal` and the trainer share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from camels_ext._native import torch_internals

__all__ = ["anchor_weight", "call_in_eval_mode", "evaluating", "logit_loss", "logit_weight"]

_T = TypeVar("_T")
# Below these sizes a term's weight stops growing, so that rounding is never amplified.
_LEAST_ANCHOR, _LEAST_LOGIT_ERROR = 0.003, 1.0
_MASKED = -1000


def _needs_training_mode(layer: nn.RNNBase) -> bool:
    """cuDNN has no backward pass in eval mode, so there a recurrent layer just loses dropout."""
    return torch.is_grad_enabled() and not next(layer.parameters()).is_cpu


@contextlib.contextmanager
def _without_attention_fast_path() -> Iterator[None]:
    """Without gradients, nn.TransformerEncoder would give other values at padded places."""
    is_switched = torch.backends.mha.get_fastpath_enabled() and not torch.compiler.is_compiling()
    if is_switched:
        torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        if is_switched:
            torch.backends.mha.set_fastpath_enabled(True)


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for a block, which gives the same values with and without gradients.

    Afterwards each submodule has its own mode again, as some may have been frozen on purpose.
    """
    training = [part for part in module.modules() if part.training]
    layers = (part for part in training if isinstance(part, nn.RNNBase))
    recurrent = [(layer, layer.dropout) for layer in layers if _needs_training_mode(layer)]
    for part in training:
        part.training = False
    for layer, _ in recurrent:
        layer.training, layer.dropout = True, 0.0
    try:
        with _without_attention_fast_path():
            yield
    finally:
        for part in training:
            part.training = True
        for layer, dropout in recurrent:
            layer.dropout = dropout


def call_in_eval_mode(module: nn.Module, forward: Callable[[], _T]) -> _T:
    """``forward()`` in eval mode, which also holds where backward recomputes a checkpointed part.

    Example:
        >>> dropout = nn.Dropout()
        >>> call_in_eval_mode(dropout, lambda: dropout(torch.ones(3))), dropout.training
        (tensor([1., 1., 1.]), True)
    """
    with evaluating(module):
        output = forward()
    if not torch.compiler.is_compiling():  # a compiled graph has its modes built in
        mode = contextlib.ExitStack()

        def enter(_: object) -> None:
            with torch.enable_grad():  # as it is while a part is recomputed
                mode.enter_context(evaluating(module))

        for node in filter(torch_internals.can_recompute, torch_internals.graph_nodes(output)):
            node.register_prehook(enter)
            node.register_hook(lambda *_: mode.close())
    return output


def logit_loss(logits: Tensor, stored: Tensor) -> Tensor:
    """The mean squared distance of logits from stored ones, which get no gradient.

    Classes that only one side has are left out, as are entries that are NaN or masked on
    either. A logit of -1000 or less counts as masked.

    Example:
        >>> logit_loss(torch.zeros(1, 3), torch.tensor([[2.0, torch.nan]]))
        tensor(4.)
    """
    if logits.shape != stored.shape:
        shared = tuple(map(slice, map(min, logits.shape, stored.shape)))
        logits, stored = logits[shared], stored[shared]
    errors = logits - stored.detach()
    counts = torch.minimum(logits.detach(), stored) > _MASKED
    return torch.where(counts, errors, 0).square().sum() / counts.sum().clamp(min=1)


def anchor_weight(anchor: Tensor, task_loss: Tensor, share: float) -> Tensor:
    """The weight at which the anchor term is about ``share`` of the task loss. It is a constant.

    It follows the loss's units, and falls where dropout or augmentation make embeddings noisy.
    """
    return share * task_loss.detach().abs() / (anchor.detach() + _LEAST_ANCHOR)


def logit_weight(error: Tensor, task_loss: Tensor, share: float) -> Tensor:
    """The weight at which `logit_loss` is at most ``share`` of the task loss. It is a constant."""
    return share * task_loss.detach().abs() / (error.detach() + _LEAST_LOGIT_ERROR)
