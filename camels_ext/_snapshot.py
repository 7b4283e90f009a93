"""The references that are stored beside samples: what the network makes of them today."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from camels_ext import _checks, _tokens
from camels_ext._encoding import Network, attention_mask, check_width
from camels_ext._native import torch_internals
from camels_ext._native.torch_internals import pytree
from camels_ext.memory import _rows
from camels_ext.memory._rows import Columns, Samples
from camels_ext.replay import evaluating

# What one pass takes at most.
_ROWS, _TOKENS = 128, 4096


@contextlib.contextmanager
def evaluating_what_is_called() -> Iterator[None]:
    """Eval mode for the modules that a plain function calls, which only a hook can find."""
    thread = threading.get_ident()
    with contextlib.ExitStack() as stack:

        def enter(module: nn.Module, _: Any) -> None:
            if module.training and threading.get_ident() == thread:
                stack.enter_context(evaluating(module))

        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
        yield


@contextlib.contextmanager
def as_stored(network: Network, samples: Samples) -> Iterator[None]:
    """Eval mode, and float32 unless 16-bit weights or inputs may rely on autocast."""
    tensors = itertools.chain(network.weights(), pytree.tree_leaves(samples.slice(0, 1).x))
    floats = (t for t in tensors if isinstance(t, Tensor) and t.is_floating_point())
    kind = (network.device or samples.device).type
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.callback(_reshard, network)
        for part in (network.encoder, getattr(network.head, "__self__", network.head)):
            if isinstance(part, nn.Module):
                stack.enter_context(evaluating(part))
        if all(tensor.itemsize >= 4 for tensor in floats):
            stack.enter_context(torch_internals.without_accelerates_autocast(network.encoder))
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _reshard(network: Network) -> None:
    """FSDP leaves a root's weights gathered until backward, and none follows a snapshot."""
    for root in (network.encoder, network.head):
        if not isinstance(root, nn.Module):
            continue
        for part in root.modules():
            if hasattr(part, "reshard"):
                cast("Any", part).reshard()


def _passes(samples: Samples) -> Iterator[tuple[Tensor, Samples]]:
    """The places and the samples of each pass. Texts of like length go together."""
    mask = samples.columns.get("x.attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        yield torch.arange(len(samples)), samples
        return
    by_length = mask.count_nonzero(dim=1).cpu().argsort(stable=True)
    for places in by_length.split(max(_TOKENS // max(mask.shape[1], 1), 1)):
        yield places, samples.select(places)


def take(
    network: Network,
    samples_of: Callable[[Tensor], Samples],
    rows: Tensor,
    *,
    with_logits: bool = False,
    with_tokens: bool = False,
) -> Columns:
    """The embeddings that some rows have now, on the CPU. They may hold NaN.

    The columns are ``z_ref``, ``logits`` if asked for, and ``tokens`` if asked for and found.
    """
    found: dict[str, Tensor] = {}
    tokens: dict[int, _tokens.Stored] = {}
    with as_stored(network, samples_of(rows[:1])):
        for start in range(0, len(rows), _ROWS):
            chunk = samples_of(rows[start : start + _ROWS])
            for some, samples in _passes(chunk):
                embedded, columns = _references(network, samples, with_logits)
                for name, part in columns.items():
                    if name not in found:
                        found[name] = part.new_empty(len(rows), *part.shape[1:])
                    check_width(name, part, found[name])
                    found[name][start + some] = part
                if with_tokens and embedded.tokens is not None:
                    stored = _tokens.store(embedded.tokens, embedded.mask)
                    tokens.update(zip((start + some).tolist(), stored, strict=True))
    if not tokens:
        return dict(found)
    return {**found, "tokens": [tokens[row] for row in range(len(rows))]}


def _references(
    network: Network, samples: Samples, with_logits: bool
) -> tuple[_tokens.Embedded, dict[str, Tensor]]:
    device = network.device
    samples = samples.map(lambda part: part.to(device))
    output = network(samples.x, alone=True)
    embedded = network.embed(output, samples.x)
    columns = {"z_ref": embedded.rows.float().cpu()}
    _rows.check_rows("the embeddings", embedded.rows, len(samples))
    if with_logits:
        is_module = isinstance(network.head, nn.Module)
        with contextlib.nullcontext() if is_module else evaluating_what_is_called():
            logits = network.predict(output, samples.tensor("task_ids"))
        _checks.check_embeddings("what head returns", logits)
        if (mask := attention_mask(samples.x, logits)) is not None:
            logits = logits.where(mask[:, :, None], torch.nan)
        columns["logits"] = logits.float().cpu()
    return embedded, columns
