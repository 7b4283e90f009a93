"""Calling a user's encoder and head, whatever they take and give."""

import contextlib
import inspect
import itertools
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
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


def _parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """Whether each named parameter is a required positional one. Wrappers are looked through."""
    parts = function.modules() if isinstance(function, nn.Module) else [function]
    for part in parts:
        with contextlib.suppress(ValueError, TypeError):  # built-ins have no signature
            given = inspect.signature(part.forward if isinstance(part, nn.Module) else part)
            if named := [p for p in given.parameters.values() if p.kind not in _VARIADIC]:
                return {p.name: p.default is p.empty and p.kind != p.KEYWORD_ONLY for p in named}
    return {}


def required_arguments(function: Callable[..., Any] | None) -> int:
    return 0 if function is None else sum(_parameters(function).values())


def _config(encoder: nn.Module) -> Any:
    """A Hugging Face model's, wherever in the encoder that is."""
    configs = (vars(part).get("config") for part in encoder.modules())
    return next((config for config in configs if hasattr(config, "output_hidden_states")), None)


def _bare(encoder: nn.Module) -> nn.Module:
    """Without DistributedDataParallel's forward, which talks to the other ranks."""
    inner = torch_internals.uncompiled(encoder)
    is_wrapped = isinstance(inner, nn.parallel.DistributedDataParallel)
    return inner.get_submodule("module") if is_wrapped else encoder


def _default_embedding(output: Any, x: Any) -> Any:
    if isinstance(output, Mapping):
        names = "sentence_embedding", "last_hidden_state", "hidden_states"
        name = next((name for name in names if output.get(name) is not None), None)
        output = output if name is None else output[name]
        output = output[-1] if name == "hidden_states" else output
    z = next((leaf for leaf in pytree.tree_leaves(output) if _is_rows(leaf)), output)
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    if isinstance(z, Tensor) and z.ndim == 3 and mask is not None and mask.shape == z.shape[:2]:
        is_token = mask[:, :, None] != 0
        return torch.where(is_token, z, 0).sum(dim=1) / is_token.sum(dim=1).clamp(min=1)
    return z


def _is_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 1 and leaf.is_floating_point()


def split_rows(output: Any, sizes: list[int]) -> list[Any]:
    """Cuts each part that has a row for every sample. Every piece keeps the other parts whole."""
    if isinstance(output, Tensor):
        has_rows = output.ndim > 0 and output.shape[0] == sum(sizes)
        return list(output.split(sizes)) if has_rows else [output] * len(sizes)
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
    """The user's encoder, how to find embeddings in its output, and the head if there is one."""

    def __init__(
        self,
        encoder: nn.Module,
        embedding: Callable[[Any, Any], Tensor] | None,
        head: Callable[..., Tensor] | None,
        padding: Padding,
    ) -> None:
        self.head = head
        self.head_takes_tasks = required_arguments(head) > 1
        self._embedding = embedding
        self._padding = padding
        self.use(encoder)

    def use(self, encoder: nn.Module) -> None:
        self.encoder = encoder
        self._parameters = _parameters(encoder)
        config = _config(encoder)
        self._padding.token = getattr(config, "pad_token_id", None)
        is_hugging_face = config is not None and "attention_mask" in self._parameters
        self._options = {"output_hidden_states": True} if is_hugging_face else {}

    def __call__(self, x: Any, *, alone: bool = False) -> Any:
        """``alone`` keeps the other ranks out of it."""
        encoder = _bare(self.encoder) if alone else self.encoder
        with _without_attention_fast_path():
            return self._call(encoder, x)

    def _call(self, encoder: nn.Module, x: Any) -> Any:
        if isinstance(x, Mapping) and self._takes_keywords(x):
            return encoder(**{**self._options, **x})
        if isinstance(x, tuple | list) and 1 < sum(self._parameters.values()) <= len(x):
            return encoder(*x)
        return encoder(x)

    def _takes_keywords(self, x: Mapping[str, Any]) -> bool:
        if len(self._parameters) < 2 or self._parameters.keys().isdisjoint(x):
            return False
        return all(name in x for name, is_required in self._parameters.items() if is_required)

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
            for part in (self.encoder, self.head):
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
            for part in root.modules() if isinstance(root, nn.Module) else ():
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
        logits = self.predict(output, samples.tensor("task_ids"))
        _checks.check_embeddings("what head returns", logits)
        return {"z_ref": z, "logits": logits.float().cpu()}


def check_width(name: str, part: Tensor, earlier: Tensor) -> None:
    if part.shape[1:] != earlier.shape[1:]:
        raise ValueError(
            f"rows of {name} have the shape {tuple(earlier.shape[1:])} in one batch and "
            f"{tuple(part.shape[1:])} in another: pool a sequence's, with embedding= if need be."
        )
