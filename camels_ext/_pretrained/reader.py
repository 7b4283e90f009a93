"""What the readers of all kinds of model share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from camels_ext import _tokens
from camels_ext._native.torch_internals import pytree
from camels_ext._tokens import Embedded

_CLASS_TOKENS = "cls_token", "class_token", "class_embedding"


class Reader(ABC):
    """Runs one kind of model as far as its last tokens.

    Attributes:
        gives_sentences: Whether the model's product is an embedding of each sentence.
    """

    gives_sentences = False

    def __init__(self, model: Any) -> None:
        self.model = model
        names = (name for name, _ in model.named_parameters())
        self._has_class_token = any(name.endswith(_CLASS_TOKENS) for name in names)

    def storable(self, x: Any) -> Any:
        """A user's batch of inputs, in the form that the memory keeps."""
        return x

    @abstractmethod
    def __call__(self, x: Any) -> Embedded: ...

    @property
    def is_sharded(self) -> bool:
        """FSDP gathers the weights in the outermost forward, so no part runs by itself."""
        return hasattr(self.model, "reshard") or hasattr(self.model, "check_is_root")

    def of_patches(self, tokens: Tensor) -> Embedded:
        if self._has_class_token:
            return Embedded(tokens[:, 0], tokens, rows_are="class tokens")
        return Embedded(_tokens.mean_of(tokens, None), tokens)


def as_one_token(rows: Tensor) -> Embedded:
    """For a model that turns out to have no tokens."""
    return Embedded(rows, rows[:, None])


def output_of(part: nn.Module, run: Callable[[], Any]) -> tuple[Any, Tensor | float]:
    """What ``part`` gives while the whole model is ``run``, and a zero to add to it.

    That zero takes backward through the whole model's output, where FSDP has its hooks.
    """
    outputs = []
    with part.register_forward_hook(lambda _, __, output: outputs.append(output)):
        leaves = pytree.tree_leaves(run())
    last = next((t for t in leaves if isinstance(t, Tensor) and t.requires_grad), None)
    return outputs[-1], 0.0 if last is None else last.flatten()[:0].sum()


def padded_last(x: Mapping[str, Any]) -> dict[str, Any]:
    """Moves the padding behind the tokens, and cuts off what no row needs.

    A token then has the same position in every batch, whichever side the tokenizer pads.
    """
    mask = x.get("attention_mask")
    if "input_ids" not in x or not isinstance(mask, Tensor) or mask.ndim != 2:
        return dict(x)
    longest = max(int(mask.count_nonzero(dim=1).max()), 1)
    places = _tokens.padding_last(mask)[:, :longest]
    return {
        key: _tokens.take(part, places) if is_for_each_token(part, mask) else part
        for key, part in x.items()
    }


def is_for_each_token(part: Any, mask: Tensor) -> bool:
    return isinstance(part, Tensor) and part.ndim in (2, 3) and part.shape[:2] == mask.shape
