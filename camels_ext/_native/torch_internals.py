"""Every use of torch's and Hugging Face's private names. Check these first after an upgrade."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils import _pytree

pytree = _pytree


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def version(tensor: Tensor) -> int:
    """Grows with each change in place. Tensors from inference mode keep no such count."""
    return 0 if tensor.is_inference() else tensor._version


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply``, without the Python wrapper that serves torch.func."""
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = base.apply
    return apply


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that was given to torch.compile, or any other as it is."""
    return getattr(module, "_orig_mod", module)


def can_recompute(node: Node) -> bool:
    """Whether this step of backward may run forward code again, as checkpointing does."""
    if isinstance(node, BackwardCFunction):
        return True
    for name in _saved_names(type(node)):
        saved = getattr(node, name)
        if any(each.unpack_hook for each in (saved if isinstance(saved, tuple) else [saved])):
            return True
    return False


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def expect_gradients(z: Tensor, loss: Tensor) -> None:
    """Tells the DistributedDataParallel that gave ``z`` about the weights that ``loss`` uses.

    With find_unused_parameters, it has written off those that its own forward pass did not use.
    """
    for node in graph_nodes(z):
        parallel = node.ddp_weakref() if hasattr(node, "ddp_weakref") else None
        if parallel is not None:
            is_searching = parallel.find_unused_parameters and not parallel.static_graph
            if is_searching and parallel.require_backward_grad_sync:
                parallel.reducer.prepare_for_backward([z, loss])
            return


def graph_nodes(output: Any) -> Iterator[Node]:
    """Each step of the backward pass from the tensors in ``output``, the nearest first."""
    tensors = (leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor))
    nodes = list({tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None})
    seen = set(nodes)
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


@contextlib.contextmanager
def without_accelerates_autocast(module: nn.Module) -> Iterator[None]:
    """Accelerate wraps a prepared model's forward in an autocast that no caller can turn off."""
    prepared = {
        part: part.forward for part in module.modules() if "_original_forward" in vars(part)
    }
    for part in prepared:
        vars(part)["forward"] = part._original_forward
    try:
        yield
    finally:
        for part, forward in prepared.items():
            vars(part)["forward"] = forward


def shifts_labels(trainer: Any) -> bool:
    """Whether Hugging Face's Trainer counts a batch's labels without each row's first."""
    return bool(getattr(trainer, "_loss_shifts_labels", False))
