"""Holding the samples, and drawing batches of them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from camels_ext import _checks
from camels_ext.memory import _balance, _coverage, _rows, _table
from camels_ext.memory._padding import Padding
from camels_ext.memory._rows import Columns, Samples

_FORMAT_VERSION = 2
_BALANCES = "task-class", "class-task", "class", "none"


class ReplayBatch(NamedTuple):
    """Stored samples, one per row. They are copies: later updates leave them as they are."""

    x: Any  # nested as it was given
    y: Any
    z_ref: Tensor
    task_ids: Tensor


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 held tensors and flat dicts of them, and its groups were always the classes."""
    stored = state["stored"]
    layout = [
        part if part in stored else {name[2:]: name for name in stored if name[:2] == f"{part}."}
        for part in "xy"
    ]
    return {**state, "layout": layout, "groups": _rows.classes(stored.get("y"), len(state["keys"]))}


class ReplayMemory:
    """Keeps at most ``capacity`` samples, by default even over tasks and the classes of each.

    What a small task or a rare class cannot fill goes to the others. Inputs keep their type and
    device. References are kept in float32, since their span is that of the values as stored.

    Args:
        capacity: The most samples to hold.
        balance: What gets equal shares of the capacity: ``"task-class"`` (tasks, and the classes
            of each), ``"class-task"`` (classes, and the tasks of each), ``"class"`` (whatever the
            task) or ``"none"`` (a plain reservoir).
        draw: How a batch is drawn: ``"even"`` over tasks and classes, from one task's ``"bank"``,
            or ``"uniform"`` over samples.
        padding: What fills rows up to one length: a number, or one for each key or index.
            Token ids, and batches that have a mask, are padded without it.
        padding_side: Where the padding goes: ``"right"`` or ``"left"``.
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
        balance: Literal["task-class", "class-task", "class", "none"] = "task-class",
        draw: Literal["even", "bank", "uniform"] = "even",
        padding: float | Mapping[Any, float] | None = None,
        padding_side: Literal["right", "left"] = "right",
        seed: int | None = None,
    ) -> None:
        self._balance = _checks.check_choice("balance", balance, _BALANCES)
        self._draw = _checks.check_choice("draw", draw, ("even", "bank", "uniform"))
        self._weights: dict[int, float] = {}
        self._capacity = _checks.check_integer("capacity", capacity, minimum=0)
        seed = (
            int(torch.randint(2**62, ())) if seed is None else _checks.check_integer("seed", seed)
        )
        self._generator = torch.Generator().manual_seed(seed)
        self._table = _table.Table(Padding(padding, padding_side))
        self._device: torch.device | None = None
        # The bookkeeping stays on the CPU, so that drawing a batch never waits for a device.
        self._tasks = torch.empty(0, dtype=torch.int64)
        self._groups = torch.empty(0, dtype=torch.int64)
        self._keys = torch.empty(0, dtype=torch.float64)
        self._planned = torch.empty(0, 0, dtype=torch.int64)
        self._lengths: dict[str, Tensor] = {}  # of each ragged column's rows

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def table(self) -> _table.Table:
        """The storage, in which sample i has row (or slot) i."""
        return self._table

    @property
    def generator(self) -> torch.Generator:
        """The source of all the memory's random choices."""
        return self._generator

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"ReplayMemory({len(self)} of {self._capacity} samples)"

    def __getstate__(self) -> dict[str, Any]:
        # A generator cannot be sent to a spawned process.
        return vars(self) | {"_generator": self._generator.get_state().tolist()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        random_state = torch.tensor(state["_generator"], dtype=torch.uint8)
        self._generator = torch.Generator().set_state(random_state)
        # Spawned processes would otherwise all write to their parent's rows.
        if len(self) > 0 and self._table.rows.tensor("z_ref").is_shared():
            self._table.samples = self._table.copy(len(self))

    @torch.no_grad()
    def add(
        self,
        x: Any,
        y: Any,
        z_ref: Tensor | Callable[[Any], Tensor],
        task: int,
        *,
        cover: bool = False,
    ) -> None:
        """Offers samples of one task, all at once or batch by batch. A balanced subset stays.

        Args:
            x: Inputs, one per row: a tensor or a list, or any nesting of those.
            y: Their targets, likewise. Integers of shape (n,) are the classes to balance.
            z_ref: Their embeddings, of shape (n, D), or a function that computes them from inputs.
                It is called without gradients, on just the samples that are needed.
            task: The task's id.
            cover: Prefer the samples whose embeddings best stand for their class, to a uniform
                subset. They are compared within this call, so offer much of the task at once.
        """
        samples = Samples.of(x, y, self._table.samples)
        count = len(samples)
        if not callable(z_ref):
            if not isinstance(z_ref, Tensor):
                raise TypeError(f"z_ref must be a tensor or a function, got {type(z_ref).__name__}")
            _rows.check_rows("z_ref", z_ref, count)

        def references_of(rows: Tensor) -> Columns:
            found = z_ref(samples.select(rows).x) if callable(z_ref) else _rows.select(z_ref, rows)
            if not isinstance(found, Tensor):
                raise TypeError(f"z_ref must give a torch.Tensor, got {type(found).__name__}")
            _rows.check_rows("z_ref", found, len(rows))
            if found.ndim != 2:
                raise ValueError(f"z_ref must have the shape (n, D), got {tuple(found.shape)}")
            return {"z_ref": found.float()}

        tasks = torch.full((count,), _checks.check_integer("task", task))
        # Reading labels from a device waits for it, and a plain reservoir has no use for them.
        uses_classes = cover or self._balance != "none" or self._draw != "uniform"
        groups = _rows.classes(y if uses_classes else None, count)
        keys = torch.rand(count, dtype=torch.float64, generator=self._generator)
        embed = (lambda rows: references_of(rows)["z_ref"]) if cover else None
        self.admit(samples, torch.arange(count), tasks, groups, keys, references_of, embed)

    def admit(
        self,
        source: Samples,
        rows: Tensor,
        tasks: Tensor,
        groups: Tensor,
        keys: Tensor,
        references_of: Callable[[Tensor], Columns],
        embed: Callable[[Tensor], Any] | None,
        donor: _table.Table | None = None,
    ) -> Tensor:
        """Offers some rows of ``source``, and gives the places in ``rows`` of those that entered.

        If it raises, the samples held are as they were. The lowest ``keys`` of a group stay.
        ``references_of`` gives the columns to store beside some rows. With ``embed``, which gives
        their embeddings, the rows that cover their group stay instead. ``donor`` is the table of
        ``source``, if its storage may be taken over.
        """
        held = len(self)
        if embed is not None and len(rows) > 0 and self._capacity > 0:
            keys = _coverage.covering_keys(
                keys, groups, self._capacity, lambda some: embed(rows[some])
            )
        tasks, groups, keys = map(
            torch.cat, [(self._tasks, tasks), (self._groups, groups), (self._keys, keys)]
        )
        kept = self._keeping_order(tasks, groups, keys)[: self._capacity]
        entering = kept[kept >= held]
        if len(entering) == 0:
            return entering

        is_free = torch.ones(len(kept), dtype=torch.bool)
        is_free[kept[kept < held]] = False
        slots = is_free.nonzero()[:, 0]
        is_taken_over = donor is not None and self._can_take_over(source, len(kept))
        if is_taken_over:  # each row keeps its place, unless that lies beyond the last slot
            entering = entering[_balance.staying_in_place(rows[entering])]
        rows = rows[entering - held]
        beside = references_of(rows) | {"task_ids": tasks[entering]}
        if donor is not None and is_taken_over:
            donor.move(rows[rows != slots], slots[rows != slots])
            beside = _rows.apply(lambda part: part.to(source.device), beside)
            self._table.samples = source.replace(source.slice(0, len(kept)).columns | beside)
        else:
            self._write(slots, source, rows, beside, len(kept))
        self._table.ragged |= set() if donor is None else donor.ragged

        sources = torch.arange(len(kept))
        sources[slots] = entering
        self._set_bookkeeping(tasks[sources], groups[sources], keys[sources])
        return entering - held

    def _can_take_over(self, source: Samples, size: int) -> bool:
        """An empty memory may take the pool's storage, so that no sample is held twice."""
        is_small_enough = len(source) <= 1.25 * size and not torch.is_inference_mode_enabled()
        return len(self) == 0 and is_small_enough and self._device in (None, source.device)

    def _write(
        self, slots: Tensor, source: Samples, rows: Tensor, beside: Columns, size: int
    ) -> None:
        held = {} if self._table.samples is None else self._table.samples.columns
        # Samples that came without logits and samples that have them can share a memory.
        if held and "logits" in beside and "logits" not in held:
            held["logits"] = _unknown_logits(len(held["z_ref"]), beside["logits"], self._table.rows)
        if "logits" in held and "logits" not in beside:
            beside["logits"] = _unknown_logits(len(rows), held["logits"], self._table.rows)

        def entering(start: int, stop: int) -> Samples:
            own = source.select(rows[start:stop]).columns
            return source.replace(own | {name: part[start:stop] for name, part in beside.items()})

        first = entering(0, 1)
        has_room = self._table.samples is not None and size <= len(self._table.samples)
        room = size if has_room else min(2 * size, self._capacity)
        self._table.make_room(first, len(self), room, self._device or source.device)
        step = _table.chunk_rows(first)
        for start in range(0, len(rows), step):
            self._table.write(slots[start : start + step], entering(start, start + step))

    def _set_bookkeeping(self, tasks: Tensor, groups: Tensor, keys: Tensor) -> None:
        self._tasks, self._groups, self._keys = tasks, groups, keys
        self._planned = self._planned[:0]
        self._lengths = self._table.lengths(len(keys))

    def _keeping_order(self, tasks: Tensor, groups: Tensor, keys: Tensor) -> Tensor:
        if self._balance == "none":
            return keys.argsort(stable=True)
        if self._balance == "class":
            return _balance.keeping_order(torch.zeros_like(tasks), groups, keys)
        if self._balance == "class-task":
            return _balance.keeping_order(groups, tasks, keys)
        if not self._weights:
            return _balance.keeping_order(tasks, groups, keys)
        distinct, which = tasks.unique(return_inverse=True)
        weights = keys.new_tensor([self._weights.get(task, 1.0) for task in distinct.tolist()])
        return _balance.keeping_order(tasks, groups, keys, weights[which])

    def resize(self, capacity: int) -> None:
        """Sets the capacity. Samples that no longer fit go, and those that stay are balanced."""
        self._capacity = _checks.check_integer("capacity", capacity, minimum=0)
        if len(self) > self._capacity:
            kept = self._keeping_order(self._tasks, self._groups, self._keys)[: self._capacity]
            with torch.inference_mode(False):
                self._table.samples = self._table.rows.select(kept)
            self._set_bookkeeping(self._tasks[kept], self._groups[kept], self._keys[kept])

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

    def sample(self, size: int) -> ReplayBatch:
        """``size`` distinct samples, or all that the memory (or the bank) has if that is fewer."""
        return _as_batch(self.gather(self.draw_slots(size)))

    def draw_slots(self, size: int) -> Tensor:
        """Chooses a batch as `sample` does, and returns its slots for `gather`."""
        size = min(_checks.check_integer("size", size, minimum=1), len(self))
        if size == 0:
            raise ValueError("the memory is empty: check len(memory) before drawing from it")
        if self._draw == "uniform":
            return torch.randperm(len(self), generator=self._generator)[:size]
        if self._draw == "bank":
            return self._draw_from_a_bank(size)
        if len(self._planned) == 0 or self._planned.shape[1] != size:
            levels = self._tasks, self._groups
            outer, inner = levels[::-1] if self._balance == "class-task" else levels
            self._planned = _balance.even_batches(outer, inner, size, self._generator)
        slots: Tensor = self._planned[0]
        self._planned = self._planned[1:]
        return slots

    def _draw_from_a_bank(self, size: int) -> Tensor:
        banks = self._tasks.unique()
        bank = banks[torch.randint(len(banks), (), generator=self._generator)]
        slots: Tensor = (self._tasks == bank).nonzero()[:, 0]
        tasks, classes = self._tasks[slots], self._groups[slots]
        batches = _balance.even_batches(tasks, classes, min(size, len(slots)), self._generator)
        return slots.index_select(0, batches[0])

    def contents(self) -> ReplayBatch:
        """Everything that the memory holds."""
        if len(self) == 0:
            raise ValueError("the memory is empty: check len(memory) before reading it")
        return _as_batch(self.gather(torch.arange(len(self))))

    def class_counts(self) -> Counter[int]:
        """Counts the stored samples of each class."""
        y = None if len(self) == 0 else self._table.rows.slice(0, len(self)).y
        return Counter(_rows.classes(y, len(self)).tolist())

    def gather(self, slots: Tensor) -> Samples:
        """Copies the samples in some slots. Sequences are padded to the longest among them."""
        samples = self._table.rows.select(slots)
        for name, lengths in self._lengths.items():
            longest = [int(lengths[slots].max())]
            cut = self._table.padding.window(name, samples.tensor(name), longest)
            samples.columns[name] = cut.contiguous()
        return samples

    def to(self, device: torch.device | str) -> Self:
        """Moves the samples, and keeps later ones there too. By default they stay where x was."""
        self._device = torch.device(device)
        if self._table.samples is not None:
            self._table.samples = self._table.copy(len(self), self._device)
        return self

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        """A copy of the whole state, which ``torch.load(weights_only=True)`` can read back.

        Args:
            copy: If False, a full memory shares its samples: save them before the next ``add``.
        """
        return {
            "format_version": _FORMAT_VERSION,
            "capacity": self._capacity,
            **self._table.state_dict(len(self), copy),
            "groups": self._groups.clone(),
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
                f"is {self._capacity}. Load it at its own capacity, and then call resize."
            )
        if state["format_version"] == 1:
            state = _from_version_1(state)
        self._table.load_state_dict(state, self._device)
        tasks = state["stored"].get("task_ids", torch.empty(0, dtype=torch.int64))
        self._set_bookkeeping(
            tasks.to("cpu", copy=True), state["groups"].cpu(), state["keys"].cpu()
        )
        self._planned, self._weights = state["planned"].cpu(), dict(state["weights"])
        self._generator.set_state(state["generator"].cpu())


def _unknown_logits(count: int, like: Any, beside: Samples) -> Tensor:
    shape = count, *like.shape[1:]
    return torch.full(shape, math.nan, dtype=torch.float32, device=beside.device)


def _as_batch(samples: Samples) -> ReplayBatch:
    return ReplayBatch(samples.x, samples.y, samples.tensor("z_ref"), samples.tensor("task_ids"))
