"""Collects a task's samples during training, and stores some of them at its end."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from camels_ext import _batches, _checks, _ranks, _snapshot, _soundness
from camels_ext._encoding import Network
from camels_ext.memory import ReplayMemory, _coverage, _rows, _table
from camels_ext.memory._pool import Pool
from camels_ext.memory._rows import Columns, Samples
from camels_ext.transfer import to_device

Balance = str | Callable[[Any, Any], Tensor]

# A pool may always take this much. Beyond it, it holds only what the memory could take in.
_SMALL_BYTES = 2**26
_NOT_STORED = "groups", "task_ids"


class Collector:
    """Holds the running task's candidates, and hands them to the memory."""

    def __init__(
        self, memory: ReplayMemory, network: Network, balance: Balance, cover: bool
    ) -> None:
        self.memory = memory
        self._network = network
        self.pool: Pool | None = None
        self.offers = 0
        self.left_out = 0  # by the latest `store`, for NaN or infinity
        self._balance = balance
        self._cover = cover
        self.end_task()

    def end_task(self) -> None:
        # A task's pools share their keys, so that storing it in pieces is like storing it at once.
        self._salt: int | None = None
        self._entered = torch.empty(0, dtype=torch.int64)  # the keys that the memory has taken in

    @property
    def groups_are_classes(self) -> bool:
        return self._balance in ("class", "task-class")

    def read(self, x: Any, y: Any) -> Samples:
        return self._read(x, y, self.pool)

    def _read(self, x: Any, y: Any, pool: Pool | None) -> Samples:
        if (reader := self._network.reader) is not None:
            sets_groups = (
                callable(self._balance) or _rows.is_classes(y) or _rows.is_list_of_classes(y)
            )
            x, y = reader.storable(x), y if sets_groups else None  # no loss would use them
        return Samples.of(x, y, self.memory.table.samples if pool is None else pool.table.samples)

    def _as_held(self, samples: Samples, pool: Pool | None) -> Samples:
        if pool is not None:
            return _batches.conformed(samples, pool.table.rows)
        if len(self.memory) > 0:
            return _batches.conformed(samples, self.memory.table.rows)
        return samples

    def add(self, samples: Samples, tasks: Tensor) -> None:
        samples = self._as_held(samples, self.pool)
        self.pool = self._added(self.pool, samples, tasks, distinct=True)
        self.offers += 1
        if len(self.memory) > 0 and len(samples) > 0:  # a loaded state has only plain containers
            self.memory.table.samples = samples.replace(self.memory.table.rows.columns)

    def _added(
        self, pool: Pool | None, samples: Samples, tasks: Tensor | None, distinct: bool
    ) -> Pool | None:
        if len(samples) == 0:
            return pool
        if pool is None:
            self._check_fit(samples)
            pool = self._new_pool(samples, distinct)
        extra: Columns = {"groups": self._groups(samples)}
        if tasks is not None:
            extra["task_ids"] = tasks
        pool.add(samples.replace(samples.columns | extra))
        return pool

    def _check_fit(self, samples: Samples) -> None:
        """Refuses at a task's first step what the memory would refuse at its end."""
        if len(self.memory) > 0:
            held = self.memory.table.rows.columns
            beside = {name: part for name, part in held.items() if not _rows.is_sample_part(name)}
            self.memory.table.shapes_for(samples.replace(samples.columns | beside))

    def _limit_for(self, samples: Samples) -> int:
        capacity = self.memory.capacity
        wanted = capacity * (_coverage.POOL_FACTOR if self._cover else 1)
        # With no more than this, the pool and the memory stay under twice the memory's size.
        needed = capacity - len(self.memory) // 3
        return max(min(wanted, max(needed, _SMALL_BYTES // _table.row_bytes(samples))), 1)

    def resize(self, capacity: int) -> None:
        self.memory.resize(capacity)
        if self.pool is not None:
            self.pool.limit = max(self.pool.limit, self._limit_for(self.pool.table.rows))

    def _new_pool(self, samples: Samples, distinct: bool) -> Pool:
        # The ranks' pools can only be merged if they give a sample the same key.
        if self._salt is None and _ranks.position()[1] > 1:
            self._salt = 0
        elif self._salt is None:
            self._salt = int(torch.randint(2**62, (), generator=self.memory.generator))
        return Pool(self._limit_for(samples), self.memory.table.padding, self._salt, distinct)

    def _groups(self, samples: Samples) -> Tensor:
        if not callable(self._balance):
            y = samples.y
            if self.groups_are_classes and _rows.is_classes(y):
                return torch.as_tensor(y, dtype=torch.int64)
            if self.groups_are_classes and _rows.is_list_of_classes(y):
                return to_device(_rows.classes(y, len(y)), samples.device)
            return torch.zeros(len(samples), dtype=torch.int64, device=samples.device)
        groups = self._balance(samples.x, samples.y)
        if not _rows.is_classes(groups) or len(groups) != len(samples):
            raise TypeError(
                f"balance must return integers of shape ({len(samples)},), got {groups!r:.80}"
            )
        return groups.long()

    def _pool_of(self, batches: Iterable[tuple[Any, Any]], is_shared: bool) -> Pool | None:
        pool = None
        for x, y in batches:
            samples = self._as_held(self._read(x, y, pool), pool)
            pool = self._added(pool, samples, None, distinct=is_shared)
        return pool

    def _pooled(self, batches: Iterable[tuple[Any, Any]] | None) -> Pool | None:
        if _ranks.position()[1] == 1:
            return self.pool if batches is None else self._pool_of(batches, is_shared=False)

        def own() -> tuple[Pool | None, Tensor]:
            pool = self.pool if batches is None else self._pool_of(batches, is_shared=True)
            return pool and pool.settled(), self.memory.generator.get_state()

        offers = _ranks.gather(own, self._network.device)
        self.memory.generator.set_state(offers[0][1])  # so that every rank chooses alike
        pools = [pool for pool, _ in offers if pool]
        for other in pools[1:]:
            pools[0].merge(other)
        return pools[0] if pools else None

    def store(
        self,
        batches: Iterable[tuple[Any, Any]] | None,
        task: int,
        with_logits: bool,
        loss_of: Callable[[Samples], Tensor],
    ) -> Counter[int] | None:
        """Stores from ``batches``, or else from the pool. If it raises, nothing has changed.

        It gives the size of each class, or None if there were no samples. ``loss_of`` gives the
        task loss of some samples.
        """
        if batches is not None and self.pool is not None and self.pool.has_other_tasks(task):
            raise ValueError(
                "the collected rows were given task=, and those of data have none: call end_task() "
                "with no data"
            )
        random_state, salt = self.memory.generator.get_state(), self._salt
        try:
            pool = self._pooled(batches)
            sizes = None if pool is None else self._admit(pool, task, with_logits, loss_of)
        except BaseException:
            self.memory.generator.set_state(random_state)
            self._salt = salt
            raise
        self.pool = None
        return sizes

    def _admit(
        self, pool: Pool, task: int, with_logits: bool, loss_of: Callable[[Samples], Tensor]
    ) -> Counter[int]:
        table, rows, groups, keys, sizes = pool.offer()
        network, columns = self._network, table.rows.columns
        tasks = torch.full((len(table.rows),), task)
        if "task_ids" in columns:
            tasks = table.rows.tensor("task_ids").cpu()
        source = table.rows.replace({n: c for n, c in columns.items() if n not in _NOT_STORED})
        select = source.replace(source.columns | {"task_ids": tasks}).select

        def snapshot(some: Tensor, **options: bool) -> Columns:
            found = _ranks.as_on_rank_0(
                lambda: _snapshot.take(network, select, some, **options), network.device
            )
            _soundness.check_references(found["z_ref"], some)
            return found

        def admit(places: Tensor) -> Tensor:
            entered = self.memory.admit(
                source,
                rows[places],
                tasks[rows[places]],
                groups[places],
                keys[places].double() / 2.0**64 + 0.5,
                lambda some: snapshot(some, with_logits=with_logits, with_tokens=True),
                (lambda some: snapshot(some)["z_ref"]) if self._cover else None,
                table,
            )
            return places[entered]

        is_new = ~torch.isin(keys, self._entered)
        unsound = _ranks.as_on_rank_0(
            lambda: _soundness.without_a_loss(network, select, rows[is_new], loss_of),
            network.device,
        )
        while True:
            is_offered = is_new & ~torch.isin(rows, unsound)
            if is_new.any() and not is_offered.any():
                raise ValueError(
                    "the encoder or the task loss gave NaN or infinity for all samples"
                )
            try:
                entered = admit(is_offered.nonzero()[:, 0])
                break
            except _soundness.NotFiniteError as error:
                unsound = torch.cat([unsound, error.rows])
        self._entered = torch.cat([self._entered, keys[entered]])
        self.left_out = len(unsound)
        return sizes if self.groups_are_classes else Counter()

    def state_dict(self) -> dict[str, Any]:
        pool = {} if self.pool is None else self.pool.state_dict()
        return {"pool": pool, "salt": self._salt, "entered": self._entered.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        like = None if self.pool is None else self.pool.table.samples
        self.pool = None
        self.end_task()
        if state:
            self._salt, self._entered = state["salt"], state["entered"].cpu()
        if state.get("pool"):
            self.pool = Pool.from_state(state["pool"], self.memory.table.padding, like)


def tasks_of(task: int | Tensor, samples: Samples) -> Tensor:
    """Each sample's task, on the samples' device."""
    if not isinstance(task, Tensor):
        task = _checks.check_integer("task", task)
        return torch.full((len(samples),), task, device=samples.device)
    if task.is_floating_point() or task.shape not in ((), (len(samples),)):
        raise ValueError(
            f"task must be an integer, or integers of shape ({len(samples)},), got {task.dtype} "
            f"of shape {tuple(task.shape)}"
        )
    return to_device(task.long(), samples.device).expand(len(samples))
