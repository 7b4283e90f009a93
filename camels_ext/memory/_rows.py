"""Batches of samples. A batch is any pytree, and is held as named columns with a row per sample."""

import numbers
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from camels_ext._native.torch_internals import pytree
from camels_ext.transfer import to_device

# A list holds what makes no tensor: strings, or tensors of different sizes.
Column: TypeAlias = Tensor | list[Any]
Columns: TypeAlias = dict[str, Column]


class Layout:
    """How columns nest to make a batch."""

    def __init__(self, names: list[str | None], spec: Any, wrapper: type | None = None) -> None:
        self.names = names  # None stands where the batch had None
        self._spec = spec
        self._wrapper = wrapper

    def build(self, columns: Mapping[str, Any]) -> Any:
        leaves = [name and columns[name] for name in self.names]
        batch = leaves[0] if self._spec is None else pytree.tree_unflatten(leaves, self._spec)
        return batch if self._wrapper is None else self._wrapper(batch)

    def plain(self) -> Any:
        """The names in dicts, lists and tuples, which ``torch.load(weights_only=True)`` takes."""
        return _plain(self.build({name: name for name in self.names if name}))

    @classmethod
    def from_plain(cls, plain: Any) -> Self:
        return cls(*pytree.tree_flatten(plain))

    def __reduce__(self) -> tuple[Any, ...]:
        names = self.build({name: name for name in self.names if name})  # a spec does not pickle
        return _restored, (names if self._wrapper is None else dict(names), self._wrapper)


def _restored(names: Any, wrapper: type | None) -> Layout:
    return Layout(*pytree.tree_flatten(names), wrapper)


def _plain(tree: Any) -> Any:
    if tree is None or isinstance(tree, str):
        return tree
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(_plain, tree))
    items = tree.items() if isinstance(tree, Mapping) else vars(tree).items()
    return {key: _plain(part) for key, part in items}


def _with_dicts(tree: Any) -> Any:
    """Mappings that are not pytrees, such as a BatchEncoding, become dicts."""
    return pytree.tree_map(lambda v: _with_dicts(dict(v)) if isinstance(v, Mapping) else v, tree)


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) > 0


def _holds_rows(value: Any, rows: int | None, prefer_rows: bool) -> bool:
    """Whether a list or tuple has an item for each sample, and is not a group of columns."""
    if not _is_sequence(value):
        return False
    if pytree.tree_is_leaf(value[0]) and not hasattr(value[0], "shape") and value[0] is not None:
        return True
    if rows not in (None, len(value)) or isinstance(value, tuple):
        return False
    leaves = pytree.tree_leaves(
        value, lambda part: part is not value and _holds_rows(part, 0, False)
    )
    sizes = {len(leaf) if _has_rows(leaf) else None for leaf in leaves if leaf is not None}
    return prefer_rows or len(sizes) > 1 or None in sizes or (rows is not None and sizes != {rows})


def _has_rows(leaf: Any) -> bool:
    return leaf.ndim > 0 if isinstance(leaf, Tensor) else _is_sequence(leaf)


def _label(key: Any) -> str:
    return str(next(getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)))


def _flatten(name: str, batch: Any, rows: int | None, prefer_rows: bool) -> tuple[Columns, Layout]:
    if isinstance(batch, Tensor):
        return {name: batch}, Layout([name], None)
    paths, spec = pytree.tree_flatten_with_path(
        _with_dicts(batch), lambda value: _holds_rows(value, rows, prefer_rows)
    )
    columns: Columns = {}
    names: list[str | None] = []
    for path, leaf in paths:
        label = ".".join([name, *map(_label, path)])
        names.append(None if leaf is None else label)
        if label in columns:
            raise ValueError(f"two parts of {name} would both be called {label}: rename one")
        if isinstance(leaf, Tensor) or _is_sequence(leaf):
            columns[label] = leaf if isinstance(leaf, Tensor) else list(leaf)
        elif leaf is not None:
            raise TypeError(
                f"{label} must be a torch.Tensor or a list with an item for each sample, got "
                f"{type(leaf).__name__}"
            )
    return columns, Layout(names, spec, type(batch) if isinstance(batch, UserDict) else None)


class Samples:
    """Inputs and their targets, as columns whose names begin with x or y.

    Further columns may ride along under other names.
    """

    def __init__(self, columns: Columns, x_layout: Layout, y_layout: Layout) -> None:
        self.columns, self.x_layout, self.y_layout = columns, x_layout, y_layout

    @classmethod
    def of(cls, x: Any, y: Any, like: "Samples | None" = None) -> Self:
        """A list of n tensors with n rows each can be read in two ways, and ``like`` decides."""
        samples = cls._read(x, y, prefer_rows=False)
        if like is not None and not samples.columns.keys() <= like.columns.keys():
            other = cls._read(x, y, prefer_rows=True)
            samples = other if other.columns.keys() <= like.columns.keys() else samples
        rows = None
        for name, column in samples.columns.items():
            rows = check_rows(name, column, rows)
        if not any(samples.x_layout.names):
            raise ValueError("x must hold at least one tensor or list")
        return samples

    @classmethod
    def _read(cls, x: Any, y: Any, prefer_rows: bool) -> Self:
        rows = next((len(t) for t in (x, y) if isinstance(t, Tensor) and t.ndim > 0), None)
        inputs, x_layout = _flatten("x", x, rows, prefer_rows)
        rows = next((len(column) for column in inputs.values() if _has_rows(column)), rows)
        targets, y_layout = _flatten("y", {} if y is None else y, rows, prefer_rows)
        return cls(inputs | targets, x_layout, y_layout)

    def __len__(self) -> int:
        column = next(iter(self.columns.values()))
        return column.shape[0] if isinstance(column, Tensor) else len(column)

    @property
    def x(self) -> Any:
        return self.x_layout.build(self.columns)

    @property
    def y(self) -> Any:
        """An empty dict where there are no targets."""
        return self.y_layout.build(self.columns)

    @property
    def device(self) -> torch.device:
        """An accelerator if any column is on one, since a copy from there would wait."""
        devices = [part.device for part in self.columns.values() if isinstance(part, Tensor)]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def tensor(self, name: str) -> Tensor:
        column = self.columns[name]
        assert isinstance(column, Tensor)
        return column

    def replace(self, columns: Columns) -> "Samples":
        return Samples(columns, self.x_layout, self.y_layout)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Samples":
        return self.replace({name: apply(function, part) for name, part in self.columns.items()})

    def select(self, rows: Tensor) -> "Samples":
        return self.replace({name: select(part, rows) for name, part in self.columns.items()})

    def slice(self, start: int, stop: int) -> "Samples":
        return self.replace({name: part[start:stop] for name, part in self.columns.items()})


def check_rows(name: str, column: Column, expected: int | None) -> int:
    shape = tuple(column.shape) if isinstance(column, Tensor) else (len(column),)
    if not shape or expected not in (None, shape[0]):
        wanted = "one row for each sample" + ("" if expected is None else f" ({expected})")
        raise ValueError(f"{name} must have {wanted}, got the shape {shape}")
    return shape[0]


def apply(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    return pytree.tree_map_only(Tensor, function, tree)


def send(tree: Any, device: torch.device) -> Any:
    """Copies the few rows of a step to a device, without waiting for it."""
    return apply(lambda part: to_device(part, device), tree)


def select(column: Column, rows: Tensor) -> Column:
    if isinstance(column, Tensor):
        return column.index_select(0, to_device(rows, column.device))
    return [column[row] for row in rows.tolist()]


def is_classes(y: Any) -> bool:
    return isinstance(y, Tensor) and y.ndim == 1 and not y.is_floating_point()


def is_list_of_classes(y: Any) -> bool:
    return type(y) is list and all(isinstance(label, numbers.Integral) for label in y)


def classes(y: Any, count: int) -> Tensor:
    """Integer labels are classes. Any other kind of target counts as a single class."""
    if is_list_of_classes(y):
        return torch.tensor(y, dtype=torch.int64)
    return y.cpu().long() if is_classes(y) else torch.zeros(count, dtype=torch.int64)


def is_sample_part(name: str) -> bool:
    """Whether a column is of the inputs or targets, and not one that rides along."""
    return name.partition(".")[0] in ("x", "y")
