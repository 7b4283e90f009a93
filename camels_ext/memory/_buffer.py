"""Holding the samples, and drawing batches of them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from camels_ext import _checks
from camels_ext.memory import _balance, _coverage, _rows
from camels_ext.transfer import to_device

_FORMAT_VERSION = 1


class ReplayBatch(NamedTuple):
    """Stored samples, one per row. They are copies: later updates leave them as they are."""

    x: Any  # a tensor or a dict of tensors, as it was given
    y: Any
    z_ref: Tensor
    task_ids: Tensor


def _resized(
    stored: Mapping[str, Tensor], rows: int, device: torch.device | None = None
) -> dict[str, Tensor]:
    # A copy that was made in inference mode could never be updated outside it.
    with torch.inference_mode(False), torch.no_grad():
        copies = {
            name: old.new_empty(rows, *old.shape[1:], device=device) for name, old in stored.items()
        }
        for name, old in stored.items():
            copies[name][: len(old)] = old[:rows]
    return copies


class ReplayMemory:
    """Keeps at most ``capacity`` samples, by default even over tasks and the classes of each.

    What a small task or a rare class cannot fill goes to the others. Inputs keep their type and
    device. References are kept in float32, since their span is that of the values as stored.

    Args:
        capacity: The most samples to hold.
        balance: What gets equal shares of the capacity: ``"task-class"``, ``"class"`` (whatever
            the task) or ``"none"`` (a plain reservoir).
        draw: How a batch is drawn: ``"even"`` over tasks and classes, from one task's ``"bank"``,
            or ``"uniform"`` over samples.
        seed: Seeds the memory's own random numbers. By default it is drawn from torch's.

    Example:
        >>> memory = ReplayMemory(capacity=4, seed=0)
        >>> x, y = torch.randn(10, 3), torch.arange(10) % 2
        >>> memory.add(x, y, z_ref=torch.randn(10, 8), task=0)
        >>> memory.add(x, y, z_ref=torch.nn.Linear(3, 8), task=1)
        >>> sorted(memory.sample(2).task_ids.tolist())
        [0, 1]
    """

    def __init__(
        self,
        capacity: int,
        *,
        balance: Literal["task-class", "class", "none"] = "task-class",
        draw: Literal["even", "bank", "uniform"] = "even",
        seed: int | None = None,
    ) -> None:
        self._balance = _checks.check_choice("balance", balance, ("task-class", "class", "none"))
        self._draw = _checks.check_choice("draw", draw, ("even", "bank", "uniform"))
        self._weights: dict[int, float] = {}
        self._capacity = _checks.check_integer("capacity", capacity, minimum=0)
        seed = (
            int(torch.randint(2**62, ())) if seed is None else _checks.check_integer("seed", seed)
        )
        self._generator = torch.Generator().manual_seed(seed)
        self._stored: dict[str, Tensor] = {}
        self._device: torch.device | None = None
        # The bookkeeping stays on the CPU, so that drawing a batch never waits for a device.
        self._tasks = torch.empty(0, dtype=torch.int64)
        self._classes = torch.empty(0, dtype=torch.int64)
        self._keys = torch.empty(0, dtype=torch.float64)
        self._planned = torch.empty(0, 0, dtype=torch.int64)

    @property
    def capacity(self) -> int:
        return self._capacity

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"ReplayMemory({len(self)} of {self._capacity} samples)"

    @torch.no_grad()
    def add(
        self,
        x: _rows.Rows,
        y: _rows.Rows,
        z_ref: Tensor | Callable[[Any], Tensor],
        task: int,
        *,
        cover: bool = False,
    ) -> None:
        """Offers samples of one task, all at once or batch by batch. A balanced subset stays.

        Args:
            x: Inputs, one per row: a tensor, or a dict of tensors.
            y: Their targets, likewise. Integers of shape (n,) are the classes to balance.
            z_ref: Their embeddings, of shape (n, D), or a function that computes them from inputs.
                It is called without gradients, on just the samples that are needed.
            task: The task's id.
            cover: Prefer the samples whose embeddings best stand for their class, to a uniform
                subset. They are compared within this call, so offer much of the task at once.
        """
        count = _rows.count("x", x)
        _rows.count("y", y, count)
        if not callable(z_ref):
            _rows.count("z_ref", z_ref, count)
        held = len(self)
        tasks = torch.cat([self._tasks, torch.full((count,), _checks.check_integer("task", task))])
        # Reading labels from a device waits for it, and a plain reservoir has no use for them.
        uses_classes = cover or self._balance != "none" or self._draw != "uniform"
        classes = torch.cat([self._classes, _rows.classes(y if uses_classes else None, count)])
        keys = torch.rand(count, dtype=torch.float64, generator=self._generator)

        def references_of(rows: Tensor) -> Tensor:
            references: Tensor = (
                z_ref(_rows.select(x, rows)) if callable(z_ref) else _rows.select(z_ref, rows)
            )
            _rows.count("z_ref", references, len(rows))
            if references.ndim != 2:
                raise ValueError(f"z_ref must have the shape (n, D), got {tuple(references.shape)}")
            return references.float()

        if cover and count > 0 and self._capacity > 0:
            keys = _coverage.covering_keys(keys, classes[held:], self._capacity, references_of)
        keys = torch.cat([self._keys, keys])
        kept = self._keeping_order(tasks, classes, keys)[: self._capacity]
        entering = kept[kept >= held]
        if len(entering) == 0:
            return

        rows = entering - held
        is_free = torch.ones(len(kept), dtype=torch.bool)
        is_free[kept[kept < held]] = False
        slots = is_free.nonzero()[:, 0]
        fields = _rows.flatten("x", _rows.select(x, rows)) | _rows.flatten(
            "y", _rows.select(y, rows)
        )
        fields |= {"z_ref": references_of(rows), "task_ids": tasks[entering]}
        self._write(slots, fields, len(kept))

        sources = torch.arange(len(kept))
        sources[slots] = entering
        self._tasks, self._classes, self._keys = tasks[sources], classes[sources], keys[sources]
        self._planned = self._planned[:0]

    def _keeping_order(self, tasks: Tensor, classes: Tensor, keys: Tensor) -> Tensor:
        if self._balance == "none":
            return keys.argsort(stable=True)
        if self._balance == "class":
            return _balance.keeping_order(torch.zeros_like(tasks), classes, keys)
        if not self._weights:
            return _balance.keeping_order(tasks, classes, keys)
        distinct, which = tasks.unique(return_inverse=True)
        weights = keys.new_tensor([self._weights.get(task, 1.0) for task in distinct.tolist()])
        return _balance.keeping_order(tasks, classes, keys, weights[which])

    def reallocate(self, forgetting: Mapping[int, float]) -> None:
        """Lets the tasks that are forgotten more keep more, when later samples need room.

        Half of the named tasks' room stays evenly shared, and half goes in proportion to
        ``forgetting``, which maps task ids to any measure that is not negative.
        """
        if self._balance != "task-class":
            raise ValueError(f'reallocate needs balance="task-class", not {self._balance!r}')
        amounts = {
            _checks.check_integer("a task", task): float(f) for task, f in forgetting.items()
        }
        if not all(0 <= amount < math.inf for amount in amounts.values()):
            raise ValueError(f"forgetting must be finite and not negative, got {amounts}")
        mean = sum(amounts.values()) / max(len(amounts), 1)
        self._weights = {task: (1 + f / mean) / 2 for task, f in amounts.items()} if mean else {}

    def _write(self, slots: Tensor, fields: dict[str, Tensor], size: int) -> None:
        if self._stored and fields.keys() != self._stored.keys():
            raise ValueError(
                f"the samples have {sorted(fields)}, but the memory holds {sorted(self._stored)}"
            )
        for name, old in self._stored.items():
            new = fields[name]
            if new.shape[1:] != old.shape[1:] or new.dtype != old.dtype:
                raise ValueError(
                    f"{name} has {new.dtype} rows of shape {tuple(new.shape[1:])}, but the memory "
                    f"holds {old.dtype} rows of shape {tuple(old.shape[1:])}. All samples need one "
                    "type and shape: pad sequences to a fixed length."
                )
        if not self._stored or size > len(self._stored["z_ref"]):
            device = self._device or next(iter(fields.values())).device
            empty = {name: new[:0].to(device) for name, new in fields.items()}
            self._stored = _resized(self._stored or empty, min(2 * size, self._capacity))
        device = self._stored["z_ref"].device
        slots = to_device(slots, device)
        for name, new in fields.items():
            # Inputs can be large, and torch would keep the pinned memory that they passed through.
            is_input = name.partition(".")[0] == "x"
            self._stored[name][slots] = new.to(device) if is_input else to_device(new, device)

    def sample(self, size: int) -> ReplayBatch:
        """``size`` distinct samples, or all that the memory (or the bank) has if that is fewer."""
        return self._gather(self._draw_slots(size))

    def _draw_seed(self) -> int:
        return int(torch.randint(2**62, (), generator=self._generator))

    def _draw_slots(self, size: int) -> Tensor:
        size = min(_checks.check_integer("size", size, minimum=1), len(self))
        if size == 0:
            raise ValueError("the memory is empty: check len(memory) before drawing from it")
        if self._draw == "uniform":
            return torch.randperm(len(self), generator=self._generator)[:size]
        if self._draw == "bank":
            return self._draw_from_a_bank(size)
        if len(self._planned) == 0 or self._planned.shape[1] != size:
            self._planned = _balance.even_batches(self._tasks, self._classes, size, self._generator)
        slots: Tensor = self._planned[0]
        self._planned = self._planned[1:]
        return slots

    def _draw_from_a_bank(self, size: int) -> Tensor:
        banks = self._tasks.unique()
        bank = banks[torch.randint(len(banks), (), generator=self._generator)]
        slots: Tensor = (self._tasks == bank).nonzero()[:, 0]
        tasks, classes = self._tasks[slots], self._classes[slots]
        batches = _balance.even_batches(tasks, classes, min(size, len(slots)), self._generator)
        return slots.index_select(0, batches[0])

    def contents(self) -> ReplayBatch:
        """Everything that the memory holds."""
        if len(self) == 0:
            raise ValueError("the memory is empty: check len(memory) before reading it")
        return self._gather(torch.arange(len(self)))

    def _class_counts(self) -> Counter[int]:
        return Counter(_rows.classes(self._stored.get("y"), len(self))[: len(self)].tolist())

    def _gather(self, slots: Tensor) -> ReplayBatch:
        slots = to_device(slots, self._stored["z_ref"].device)
        fields = {name: part.index_select(0, slots) for name, part in self._stored.items()}
        return ReplayBatch(*(_rows.unflatten(name, fields) for name in ReplayBatch._fields))

    def to(self, device: torch.device | str) -> Self:
        """Moves the samples, and keeps later ones there too. By default they stay where x was."""
        self._device = torch.device(device)
        self._stored = _resized(self._stored, len(self), self._device)
        return self

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        """A copy of the whole state, which ``torch.load(weights_only=True)`` can read back.

        Args:
            copy: If False, a full memory shares its samples: save them before the next ``add``.
        """
        is_shared = not copy and len(self) == self._capacity
        return {
            "format_version": _FORMAT_VERSION,
            "capacity": self._capacity,
            "stored": dict(self._stored) if is_shared else _resized(self._stored, len(self)),
            "weights": dict(self._weights),
            "keys": self._keys.clone(),
            "planned": self._planned.clone(),
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _checks.check_state(state, _FORMAT_VERSION, "stored", "ReplayMemory")
        if state["capacity"] != self._capacity:
            raise ValueError(
                f"the state is that of a memory of capacity {state['capacity']}, but this one's "
                f"is {self._capacity}"
            )
        self._stored = _resized(state["stored"], len(state["keys"]), self._device)
        self._keys, self._planned = state["keys"].cpu(), state["planned"].cpu()
        self._weights = dict(state["weights"])
        self._generator.set_state(state["generator"].cpu())
        empty = torch.empty(0, dtype=torch.int64)
        self._tasks = self._stored.get("task_ids", empty)[: len(self)].to("cpu", copy=True)
        self._classes = _rows.classes(self._stored.get("y", {}), len(self)).clone()
