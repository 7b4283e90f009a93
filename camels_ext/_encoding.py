"""Calling a user's encoder and head, whatever they take and give."""

import contextlib
import inspect
import itertools
import threading
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from camels_ext import _checks
from camels_ext._native import torch_internals
from camels_ext._native.torch_internals import pytree
from camels_ext.memory import _rows
from camels_ext.memory._padding import Padding
from camels_ext.memory._rows import Columns, Samples
from camels_ext.replay import _without_attention_fast_path, evaluating

_SNAPSHOT_BATCH = 128
_EMBEDDINGS = (
    "sentence_embedding",
    "encoder_last_hidden_state",
    "last_hidden_state",
    "hidden_states",
)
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


def _default_embedding(output: Any, x: Any) -> Any:
    given = output if isinstance(output, Mapping) else {}
    name = next((name for name in _EMBEDDINGS if given.get(name) is not None), None)
    if name is not None:
        output = output[name][-1] if name == "hidden_states" else output[name]
    z = next((leaf for leaf in pytree.tree_leaves(output) if _is_rows(leaf)), None)
    if z is None:
        return output
    if z.ndim == 3 and (is_token := _tokens(x, z)) is not None:
        return torch.where(is_token, z, 0).sum(dim=1) / is_token.sum(dim=1).clamp(min=1)
    if name is not None and z.ndim > 2:  # of tokens, or a convolution's map
        return z.mean(dim=1) if z.ndim == 3 else z.flatten(2).mean(dim=2)
    return z


def _tokens(x: Any, like: Tensor) -> Tensor | None:
    """Where ``like``, of shape (n, length, width), holds no padding, if the inputs tell."""
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    is_usable = isinstance(mask, Tensor) and like.ndim == 3 and mask.shape == like.shape[:2]
    return mask[:, :, None] != 0 if is_usable and mask is not None else None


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


@contextlib.contextmanager
def _evaluating_what_is_called() -> Iterator[None]:
    """Eval mode for the modules that a plain function calls, which only a hook can find."""
    thread = threading.get_ident()
    with contextlib.ExitStack() as stack:

        def enter(module: nn.Module, _: Any) -> None:
            if module.training and threading.get_ident() == thread:
                stack.enter_context(evaluating(module))

        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
        yield


class Network:
    """The user's encoder, how to find embeddings in its output, and the head if there is one."""

    def __init__(
        self,
        encoder: nn.Module,
        embedding: Callable[[Any, Any], Tensor] | None,
        head: Callable[..., Tensor] | None,
        padding: Padding,
    ) -> None:
        self.head = head
        self.head_takes_tasks = takes_tasks(head, 1)
        self._embedding = embedding
        self.padding = padding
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

    def __call__(self, x: Any, *, alone: bool = False) -> Any:
        """Runs the encoder. With ``alone``, the other ranks need not take part."""
        encoder = _bare(self.encoder) if alone else self.encoder
        with _without_attention_fast_path():
            return self._call(encoder, x)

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

    def embeddings(self, output: Any, x: Any) -> Tensor:
        if self._embedding is not None:
            z, source = self._embedding(output, x), "what embedding returns"
        else:
            z = output if isinstance(output, Tensor) else _default_embedding(output, x)
            source = "the encoder's output"
        _checks.check_embeddings(source, z)
        return z.flatten(1)

    def predict(self, output: Any, tasks: Tensor | None) -> Any:
        if self.head is None:
            return output
        return self.head(output, tasks) if self.head_takes_tasks else self.head(output)

    def _weights(self) -> Iterator[Tensor]:
        return itertools.chain(self.encoder.parameters(), self.encoder.buffers())

    @property
    def device(self) -> torch.device | None:
        return next((weight.device for weight in self._weights()), None)

    @contextlib.contextmanager
    def _as_stored(self, samples: Samples) -> Iterator[None]:
        """Eval mode, and float32 unless 16-bit weights or inputs may rely on autocast."""
        tensors = itertools.chain(self._weights(), pytree.tree_leaves(samples.slice(0, 1).x))
        floats = (t for t in tensors if isinstance(t, Tensor) and t.is_floating_point())
        kind = (self.device or samples.device).type
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.callback(self._reshard)
            for part in (self.encoder, getattr(self.head, "__self__", self.head)):
                if isinstance(part, nn.Module):
                    stack.enter_context(evaluating(part))
            if all(tensor.itemsize >= 4 for tensor in floats):
                stack.enter_context(torch_internals.without_accelerates_autocast(self.encoder))
                if torch.amp.is_autocast_available(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def _reshard(self) -> None:
        """FSDP leaves a root's weights gathered until backward, and none follows a snapshot."""
        for root in (self.encoder, self.head):
            if not isinstance(root, nn.Module):
                continue
            for part in root.modules():
                if hasattr(part, "reshard"):
                    cast("Any", part).reshard()

    def snapshot(
        self, take: Callable[[Tensor], Samples], rows: Tensor, with_logits: bool
    ) -> Columns:
        """The embeddings, and the logits if asked, that some rows have now, on the CPU."""
        found: dict[str, Tensor] = {}
        with self._as_stored(take(rows[:1])):
            for start in range(0, len(rows), _SNAPSHOT_BATCH):
                samples = take(rows[start : start + _SNAPSHOT_BATCH])
                for name, part in self._references(samples, with_logits).items():
                    if name not in found:
                        found[name] = part.new_empty(len(rows), *part.shape[1:])
                    check_width(name, part, found[name])
                    found[name][start : start + len(part)] = part
        return dict(found)

    def _references(self, samples: Samples, with_logits: bool) -> dict[str, Tensor]:
        device = self.device
        samples = samples.map(lambda part: part.to(device))
        output = self(samples.x, alone=True)
        z = self.embeddings(output, samples.x).float().cpu()
        _rows.check_rows("the embeddings", z, len(samples))
        if not z.isfinite().all():
            raise ValueError("the encoder gave NaN or infinity for some samples")
        if not with_logits:
            return {"z_ref": z}
        is_module = isinstance(self.head, nn.Module)
        with contextlib.nullcontext() if is_module else _evaluating_what_is_called():
            logits = self.predict(output, samples.tensor("task_ids"))
        _checks.check_embeddings("what head returns", logits)
        if (is_token := _tokens(samples.x, logits)) is not None:
            logits = logits.where(is_token, torch.nan)
        return {"z_ref": z, "logits": logits.float().cpu()}


def check_width(name: str, part: Tensor, earlier: Tensor) -> None:
    if part.shape[1:] != earlier.shape[1:]:
        raise ValueError(
            f"rows of {name} have the shape {tuple(earlier.shape[1:])} in one batch and "
            f"{tuple(part.shape[1:])} in another: pool a sequence's, with embedding= if need be."
        )
