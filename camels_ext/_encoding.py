"""Calling a user's encoder and head, whatever they take and give."""

import contextlib
import inspect
import itertools
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from camels_ext import _checks, _pretrained, _tokens
from camels_ext._native import torch_internals
from camels_ext._native.torch_internals import pytree
from camels_ext._pretrained.checkpointing import checkpointed_layers, checkpointing
from camels_ext._pretrained.hugging_face import last_states
from camels_ext._tokens import Embedded
from camels_ext.memory import ReplayMemory
from camels_ext.memory._rows import Samples
from camels_ext.replay import _without_attention_fast_path, call_in_eval_mode, evaluating

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


def _signature(function: Callable[..., Any]) -> tuple[Any, list[inspect.Parameter]]:
    """What takes the arguments, once wrappers are looked through, and its named parameters."""
    parts = function.modules() if isinstance(function, nn.Module) else [function]
    for part in parts:
        with contextlib.suppress(ValueError, TypeError):  # built-ins have no signature
            given = inspect.signature(part.forward if isinstance(part, nn.Module) else part)
            if named := [p for p in given.parameters.values() if p.kind not in _VARIADIC]:
                return part, named
    return function, []


def takes_tasks(function: Callable[..., Any] | None, position: int) -> bool:
    """Whether the argument there is required, or else named for the task."""
    found = [] if function is None else _signature(function)[1][position : position + 1]
    positional = (p for p in found if p.kind != p.KEYWORD_ONLY)
    return any(p.default is p.empty or p.name.startswith("task") for p in positional)


def _padding_token(encoder: nn.Module) -> int | None:
    configs = (vars(part).get("config") for part in encoder.modules())
    tables = (p for p in encoder.modules() if isinstance(p, nn.Embedding | nn.EmbeddingBag))
    tokens = itertools.chain(
        (getattr(config, "pad_token_id", None) for config in configs),
        (table.padding_idx for table in itertools.islice(tables, 1)),
    )
    return next((token for token in tokens if token is not None), None)


def _gives_hidden_states(model: Any) -> bool:
    """Whether it is a Hugging Face model, and not a user's own module around one."""
    if not hasattr(getattr(model, "config", None), "output_hidden_states"):
        return False
    given = inspect.signature(model.forward).parameters.values()
    return any(p.name == "output_hidden_states" or p.kind == p.VAR_KEYWORD for p in given)


def _bare(encoder: nn.Module) -> nn.Module:
    """Unwraps DistributedDataParallel, whose forward talks to the other ranks."""
    inner = torch_internals.uncompiled(encoder)
    is_wrapped = isinstance(inner, nn.parallel.DistributedDataParallel)
    return inner.get_submodule("module") if is_wrapped else encoder


def _states(output: Any) -> tuple[Any, bool]:
    """The part of an output that holds the embeddings, and whether it was known by its name."""
    if isinstance(output, Mapping) and output.get("sentence_embedding") is not None:
        return output["sentence_embedding"], True
    if (states := last_states(output)) is not None:
        return states, True
    return next((leaf for leaf in pytree.tree_leaves(output) if _is_rows(leaf)), output), False


def _pooled(output: Any, x: Any) -> Any:
    z, is_named = _states(output)
    if (mask := attention_mask(x, z)) is not None:
        return _tokens.mean_of(z, mask)
    if is_named and z.ndim > 2:  # of tokens, or a convolution's map
        return z.mean(dim=1) if z.ndim == 3 else z.flatten(2).mean(dim=2)
    return z


def _has_tokens(z: Any) -> bool:
    return isinstance(z, Tensor) and z.ndim == 3


def attention_mask(x: Any, like: Any) -> Tensor | None:
    """Where ``like``, of shape (n, length, width), holds no padding, if the inputs tell."""
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    if isinstance(mask, Tensor) and _has_tokens(like) and mask.shape == like.shape[:2]:
        return mask != 0
    return None


def _is_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 1 and leaf.is_floating_point()


def split_rows(output: Any, sizes: list[int]) -> list[Any]:
    """Cuts each part that has a row for every sample. Every piece keeps the other parts whole."""
    if isinstance(output, Tensor):
        if output.ndim > 0 and output.shape[0] == sum(sizes):
            return list(output.split(sizes))
        is_recurrent_state = output.ndim == 3 and output.shape[1] == sum(sizes)
        return list(output.split(sizes, dim=1)) if is_recurrent_state else [output] * len(sizes)
    if _is_list_of_rows(output, sum(sizes)):
        ends = list(itertools.accumulate(sizes))
        return [output[end - size : end] for size, end in zip(sizes, ends, strict=True)]
    if isinstance(output, UserDict):
        return list(map(type(output), split_rows(dict(output), sizes)))
    leaves, spec = pytree.tree_flatten(output, lambda part: part is not output)
    if spec.is_leaf():
        return [output] * len(sizes)
    pieces = [split_rows(leaf, sizes) for leaf in leaves]
    return [pytree.tree_unflatten([p[i] for p in pieces], spec) for i in range(len(sizes))]


def _is_list_of_rows(output: Any, count: int) -> bool:
    if type(output) is not list or len(output) != count:
        return False
    return not all(isinstance(item, Tensor) and item.shape[:1] == (count,) for item in output)


class Network:
    """The user's encoder, how to find embeddings in its output, and the head if there is one.

    Args:
        only_anchors: Whether no task loss needs the encoder's output.
    """

    def __init__(
        self,
        encoder: nn.Module,
        embedding: Callable[[Any, Any], Tensor] | None,
        head: Callable[..., Tensor] | None,
        memory: ReplayMemory,
        only_anchors: bool,
    ) -> None:
        self.head = head
        self.head_takes_tasks = takes_tasks(head, 1)
        self._embedding = embedding
        self._memory, self._only_anchors = memory, only_anchors
        self.padding = memory.table.padding
        self.use(encoder)

    def use(self, encoder: nn.Module) -> None:
        self.encoder = encoder
        model, named = _signature(encoder)
        positional = [p for p in named if p.kind != p.KEYWORD_ONLY]
        self._names = {p.name for p in named}
        self._required = [p.name for p in positional if p.default is p.empty]
        # An argument with another default than None is a setting, and no part of a batch.
        inputs = itertools.takewhile(
            lambda p: p.default is p.empty or p.default is None, positional
        )
        self._inputs = [p.name for p in inputs]
        self._options = {"output_hidden_states": True} if _gives_hidden_states(model) else {}
        self.padding.token = _padding_token(encoder)
        names = self._inputs if len(self._inputs) > 1 else []
        self.padding.arguments = {f"x.{index}": name for index, name in enumerate(names)}
        is_ours_to_call = self._only_anchors and self.head is None and self._embedding is None
        self._reader = _pretrained.reader_of(encoder, self.padding) if is_ours_to_call else None

    @property
    def _keeps_tokens(self) -> bool:
        """A memory that was filled with one embedding for each sample goes on that way."""
        return len(self._memory) == 0 or "tokens" in self._memory.table.rows.columns

    @property
    def reader(self) -> _pretrained.Reader | None:
        """What runs a pretrained model as far as its tokens, if nothing else is needed of it."""
        return self._reader if self._reader is not None and self._keeps_tokens else None

    def takes(self, name: str) -> bool:
        return name in self._names

    def replay(self, x: Any) -> Any:
        """Runs the encoder in eval mode, with gradients and without the other ranks."""
        layers = checkpointed_layers(self.encoder) if self.reader else []
        if not layers:
            return call_in_eval_mode(self.encoder, lambda: self(x, alone=True))
        with evaluating(self.encoder), checkpointing(layers):
            return self(x, alone=True)

    def __call__(self, x: Any, *, alone: bool = False) -> Any:
        """Runs the encoder. With ``alone``, the other ranks need not take part."""
        encoder = _bare(self.encoder) if alone else self.encoder
        with _without_attention_fast_path():
            return self._call(encoder, x) if self.reader is None else self.reader(x)

    def _call(self, encoder: nn.Module, x: Any) -> Any:
        if isinstance(x, Mapping) and self._takes_keywords(x):
            return encoder(**{**self._options, **x})
        if isinstance(x, tuple | list) and self._takes_items(x):
            return encoder(*x, **self._options)
        return encoder(x, **self._options)

    def _takes_keywords(self, x: Mapping[str, Any]) -> bool:
        is_known = len(self._names) > 1 and not self._names.isdisjoint(x)
        return is_known and all(name in x for name in self._required)

    def _takes_items(self, x: tuple[Any, ...] | list[Any]) -> bool:
        if len(self._required) > 1:
            return len(self._required) <= len(x)
        has_tensors = isinstance(x, tuple) and all(isinstance(item, Tensor) for item in x)
        return has_tensors and 1 < len(x) <= len(self._inputs)

    def embed(self, output: Any, x: Any) -> Embedded:
        """Finds the embeddings in the encoder's output for ``x``."""
        if isinstance(output, Embedded):
            return output
        if self._embedding is not None:
            z, source = self._embedding(output, x), "what embedding returns"
            if _has_tokens(z) and self._keeps_tokens:
                return self._of_tokens(z, x)
        else:
            if self._only_anchors and self._keeps_tokens:
                z, is_named = _states(output)
                if _has_tokens(z) and self._is_a_sequence(z, x, is_named):
                    return self._of_tokens(z, x)
            z = output if isinstance(output, Tensor) else _pooled(output, x)
            source = "the encoder's output"
        _checks.check_embeddings(source, z)
        return Embedded(z.flatten(1))

    def _mask(self, x: Any) -> Tensor | None:
        return self.padding.mask(Samples.of(x, None).columns)

    def _is_a_sequence(self, z: Tensor, x: Any, is_named: bool) -> bool:
        mask = self._mask(x)
        return is_named if mask is None else mask.shape == z.shape[:2]

    def _of_tokens(self, tokens: Tensor, x: Any) -> Embedded:
        mask = _tokens.fit_mask(self._mask(x), tokens)
        return Embedded(_tokens.mean_of(tokens, mask), tokens, mask)

    def predict(self, output: Any, tasks: Tensor | None) -> Any:
        if self.head is None:
            return output
        return self.head(output, tasks) if self.head_takes_tasks else self.head(output)

    def weights(self) -> Iterator[Tensor]:
        return itertools.chain(self.encoder.parameters(), self.encoder.buffers())

    @property
    def device(self) -> torch.device | None:
        return next((weight.device for weight in self.weights()), None)


def check_width(name: str, part: Tensor, earlier: Tensor) -> None:
    if part.shape[1:] != earlier.shape[1:]:
        raise ValueError(
            f"rows of {name} have the shape {tuple(earlier.shape[1:])} in one batch and "
            f"{tuple(part.shape[1:])} in another: pool a sequence's, or return its tokens from "
            "embedding=."
        )
