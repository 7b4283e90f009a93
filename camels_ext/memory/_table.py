"""Storage for samples, which grows as they come."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from camels_ext._native.torch_internals import pytree
from camels_ext.memory import _rows
from camels_ext.memory._padding import Padding, both_tensors, check_names
from camels_ext.memory._rows import Column, Layout, Samples
from camels_ext.transfer import to_device

_CHUNK_BYTES = 2**22


def row_bytes(samples: Samples) -> int:
    """Estimates a sample's size from the first. Whatever is not a tensor counts as 128 bytes."""
    size = 0
    for column in samples.slice(0, 1).columns.values():
        leaves = pytree.tree_leaves(column)
        size += sum(leaf.nbytes if isinstance(leaf, Tensor) else 128 for leaf in leaves)
    return max(size, 1)


def chunk_rows(samples: Samples) -> int:
    """How many rows to handle at a time, so that temporary copies stay small."""
    return max(_CHUNK_BYTES // row_bytes(samples), 1)


def _own_copy(leaf: Any) -> Any:
    """NumPy's strings become plain ones, which ``torch.load(weights_only=True)`` takes."""
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return str.__str__(leaf) if isinstance(leaf, str) else leaf


def _plain_layout(samples: Samples) -> tuple[Any, Any]:
    return samples.x_layout.plain(), samples.y_layout.plain()


class Table:
    """Columns with room to spare. Its owner knows which rows are in use.

    Attributes:
        samples: All rows, used or not. None until there have been some.
        ragged: The columns whose rows have differed in length. Each is padded to its longest.
    """

    def __init__(self, padding: Padding) -> None:
        self.padding = padding
        self.samples: Samples | None = None
        self.ragged: set[str] = set()

    @property
    def rows(self) -> Samples:
        assert self.samples is not None
        return self.samples

    def shapes_for(self, new: Samples) -> dict[str, tuple[int, ...]]:
        """The row shapes that would have to change. It raises if the samples cannot go in."""
        if self.samples is None:
            return {}
        check_names(new.columns, self.samples.columns)
        shapes = {}
        for name, old in self.samples.columns.items():
            column = new.columns[name]
            if isinstance(column, list) and isinstance(old, list):
                continue
            column, old = both_tensors(name, column, old)
            if column.shape[1:] != old.shape[1:] or column.dtype != old.dtype:
                shapes[name] = self.padding.shared_shape(name, column, old, new.columns)
        return shapes

    def make_room(self, new: Samples, used: int, room: int, device: torch.device | None) -> None:
        """Keeps the first ``used`` rows, and has at least ``room`` that fit those of ``new``."""
        shapes = self.shapes_for(new)
        if self.samples is None:
            self.samples = new.slice(0, 0)
        elif not shapes and room <= len(self.samples):
            self.samples = new.replace(self.samples.columns)  # its containers may be richer
            return
        else:
            device = None
        room, columns = max(room, len(self.samples)), dict(self.samples.columns)
        for name, old in columns.items():
            shape = shapes.get(name)
            if isinstance(old, Tensor) and shape is not None:
                if name != "logits" and old.shape[1] != new.tensor(name).shape[1]:
                    self.ragged.add(name)
                if shape == old.shape[1:] and room == len(old):
                    continue
            elif room == len(old):
                continue
            columns[name] = self._copied(name, old[:used], room, device, shape)
        self.samples = new.replace(columns)

    def _copied(
        self,
        name: str,
        old: Column,
        room: int,
        device: torch.device | None,
        shape: Sequence[int] | None = None,
    ) -> Column:
        if isinstance(old, list):
            items: list[Any] = _rows.apply(lambda part: part.to(device), old)
            return items + [None] * (room - len(old))
        # A copy that was made in inference mode could never be updated outside it.
        with torch.inference_mode(False), torch.no_grad():
            copy = old.new_empty(room, *(shape or old.shape[1:]), device=device)
            if copy.shape[1:] != old.shape[1:]:
                copy[: len(old)] = self.padding.value(name, old)
            self.padding.window(name, copy[: len(old)], old.shape[1:]).copy_(old)
        return copy

    def copy(self, used: int, device: torch.device | None = None) -> Samples:
        columns = self.rows.slice(0, used).columns.items()
        return self.rows.replace({n: self._copied(n, part, used, device) for n, part in columns})

    def write(self, where: Tensor | slice, new: Samples) -> None:
        for name, column in self.rows.columns.items():
            rows = new.columns[name]
            if isinstance(column, list):
                slots = range(len(column))[where] if isinstance(where, slice) else where.tolist()
                for slot, item in zip(slots, rows, strict=True):
                    column[slot] = pytree.tree_map(_own_copy, item)
                continue
            assert isinstance(rows, Tensor)
            rows = self.padding.fit(name, rows.detach(), column.shape[1:])
            index = where if isinstance(where, slice) else to_device(where, column.device)
            column[index] = to_device(rows, column.device)

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Copies rows within the table. No row may be both a target and a source of others."""
        size = chunk_rows(self.rows)
        for source, target in zip(sources.split(size), targets.split(size), strict=True):
            self.write(target, self.rows.select(source))

    def lengths(self, used: int) -> dict[str, Tensor]:
        """How much of each ragged column each row needs. Columns of one width stay aligned."""
        widths = {name: self.rows.tensor(name).shape[1] for name in self.ragged if used > 0}
        known = (n for n in widths if self.padding.can_be_told_from_data(n, self.rows.tensor(n)))
        can_be_cut = {widths[name] for name in known}
        widths = {name: width for name, width in widths.items() if width in can_be_cut}
        by_width: dict[int, Tensor] = {}
        for name, width in widths.items():
            chunks = self.rows.tensor(name)[:used].split(chunk_rows(self.rows))
            own = torch.cat([self.padding.lengths(name, chunk) for chunk in chunks]).cpu()
            by_width[width] = torch.maximum(own, by_width.get(width, own))
        return {name: by_width[width] for name, width in widths.items()}

    def state_dict(self, used: int, copy: bool = True) -> dict[str, Any]:
        if self.samples is None:
            return {"stored": {}}
        # torch.save writes all of a tensor's storage, whichever rows are asked for.
        samples = self.copy(used) if copy or used < len(self.samples) else self.samples
        return {
            "stored": dict(samples.columns),
            "layout": _plain_layout(samples),
            "ragged": dict.fromkeys(sorted(self.ragged), True),
            "is_left": self.padding.is_left,
        }

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        held, self.samples, self.ragged = self.samples, None, set(state.get("ragged", ()))
        if self.ragged:
            self.padding.is_left = state["is_left"]
        if state["stored"]:
            self.samples = Samples(state["stored"], *map(Layout.from_plain, state["layout"]))
            # A state has only plain containers. Those of the samples held may be richer.
            if held is not None and _plain_layout(held) == _plain_layout(self.samples):
                self.samples = held.replace(state["stored"])
            self.samples = self.copy(len(self.samples), device)
