"""The rows of one step: the new ones, followed by the replayed ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from camels_ext import _batches, _ranks
from camels_ext._native.torch_internals import pytree
from camels_ext.memory import ReplayMemory, _rows
from camels_ext.memory._padding import check_names
from camels_ext.memory._rows import Samples
from camels_ext.transfer import to_device


class Step(NamedTuple):
    x: Any
    y: Any  # None where there are no targets
    tasks: Tensor | None  # only if the task loss or the head takes them
    new: int
    replayed: int = 0
    beside: dict[str, Any] = {}  # noqa: RUF012  the replayed rows' references and tasks


def draw(memory: ReplayMemory, size: int, times: int) -> Samples:
    # Every rank makes every rank's draw, so that one saved state restores them all.
    rank, ranks = _ranks.position()
    slots = [memory.draw_slots(size) for _ in range(ranks * times)]
    own = slots[rank * times : (rank + 1) * times]
    return memory.gather(own[0] if times == 1 else torch.cat(own))


def _step(samples: Samples, tasks: Tensor | None, new: int, old: Samples | None) -> Step:
    y = samples.y if any(samples.y_layout.names) else None
    if old is None:
        return Step(samples.x, y, tasks, new)
    beside = {name: part for name, part in old.columns.items() if not _rows.is_sample_part(name)}
    return Step(samples.x, y, tasks, new, len(old), beside)


def of_new(new: Samples, tasks: Tensor | None) -> Step:
    return _step(new, tasks, len(new), None)


def of_old(old: Samples, device: torch.device, with_tasks: bool) -> Step:
    old = old.map(lambda part: to_device(part, device))
    return _step(old, old.tensor("task_ids") if with_tasks else None, 0, old)


def joined(new: Samples, tasks: Tensor | None, old: Samples, memory: ReplayMemory) -> Step:
    """Each replayed part goes to the device of its new counterpart."""
    old = _batches.conformed(old, new)
    stored = {name: part for name, part in old.columns.items() if _rows.is_sample_part(name)}
    check_names(new.columns, stored)
    columns = {}
    for name, part in new.columns.items():
        first = part if isinstance(part, Tensor) else pytree.tree_leaves(part[:1] or [0])[0]
        sent = _rows.send(stored[name], first.device) if isinstance(first, Tensor) else stored[name]
        columns[name] = memory.table.padding.join(name, part, sent, stored)
    if tasks is not None:
        tasks = torch.cat([tasks, to_device(old.tensor("task_ids"), tasks.device)])
    return _step(new.replace(columns), tasks, len(new), old)
