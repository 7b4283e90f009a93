"""The samples of the running task from which the memory will choose."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camels_ext.memory import _fingerprint, _table
from camels_ext.memory._padding import Padding
from camels_ext.memory._rows import Samples
from camels_ext.transfer import to_device

_GROWTH = 8  # so that the old rows add little while they are copied
_STAGING_BYTES, _STAGING_ROWS = 2**23, 4096


class Offer(NamedTuple):
    """What a pool has chosen."""

    table: _table.Table
    rows: Tensor  # of the table
    groups: Tensor  # of those rows
    keys: Tensor  # likewise
    sizes: Counter[int]  # the distinct samples that each group has had


class Pool:
    """Keeps a uniform sample of each group, in equal shares, from batches that pass once or often.

    Each sample has a random key, and a group keeps its lowest. A key is a hash of the sample, so
    one that comes again, in a later epoch or on another rank, is known by it and kept once.

    Batches are appended, and thinned out when enough have come. All of that runs on the samples'
    device with shapes that are known in advance, so the host never waits.

    Args:
        limit: The most samples to keep.
        salt: Seeds the keys. Pools can be merged only if they share it.
        distinct: If False, equal rows count as different samples.
    """

    def __init__(self, limit: int, padding: Padding, salt: int, distinct: bool = True) -> None:
        self.limit, self._salt, self._distinct = limit, salt, distinct
        self.table = _table.Table(padding)
        self._filled = 0
        self._offered = 0
        self._staging = 0
        # For each row that has been through a thinning: its key, how often it came (0 if an equal
        # row stands for it), and how many rows of its group it accounts for.
        self._ledger = torch.empty(3, 0, dtype=torch.int64)

    def __len__(self) -> int:
        return self._filled

    def add(self, samples: Samples) -> None:
        """Appends samples, which must have a column named ``groups``."""
        count = len(samples)
        if count > 0:
            self._append(samples, count)
            if self._filled >= self.limit + self._staging:
                self._thin()

    def _append(self, samples: Samples, count: int) -> None:
        device, room = None, 0 if self.table.samples is None else len(self.table.samples)
        if self._filled + count > room:
            device = samples.device
            by_size = min(_STAGING_BYTES // _table.row_bytes(samples), _STAGING_ROWS)
            self._staging = max(self.limit // 8, by_size, 1)
            room = max(self.limit + self._staging + count, self._filled + count)
            while room // _GROWTH >= max(self._filled + count, by_size):
                room //= _GROWTH
        self.table.make_room(samples, self._filled, room, device)
        self.table.write(slice(self._filled, self._filled + count), samples)
        self._filled += count

    def _enter_new_rows(self) -> Tensor:
        new = self.table.rows.slice(self._ledger.shape[1], self._filled)
        groups = new.tensor("groups")
        if self._distinct:
            keys = _fingerprint.of_rows(new, self.table.padding, self._salt)
        else:
            keys = torch.arange(len(new), device=groups.device) + (self._offered + self._salt)
            keys = _fingerprint.scrambled(keys)
        self._offered += len(new)
        ones = torch.ones_like(keys)
        ledger = to_device(self._ledger, keys.device)
        self._ledger = torch.cat([ledger, torch.stack([keys, ones, ones])], dim=1)
        return self._ledger

    def _thin(self) -> None:
        keys, sightings, shares = self._enter_new_rows()
        count, groups = self._filled, self.table.rows.tensor("groups")[: self._filled]
        by_key = keys.argsort(stable=True)
        order = by_key[groups[by_key].argsort(stable=True)]
        sorted_groups, sorted_keys = groups[order], keys[order]
        differs = (sorted_keys[1:] != sorted_keys[:-1]) | (sorted_groups[1:] != sorted_groups[:-1])
        is_first = torch.cat([differs.new_ones(1), differs])
        sample = is_first.cumsum(0) - 1
        leader = torch.searchsorted(sorted_groups, sorted_groups)

        zeros = torch.zeros_like(keys)
        sightings[order] = zeros.index_add(0, sample, sightings[order])[sample] * is_first
        shares[order] = zeros.index_add(0, leader, shares[order])
        if count > self.limit:
            turns = zeros.index_put((order,), torch.where(is_first, sample - sample[leader], count))
            self._keep(by_key[turns[by_key].argsort(stable=True)[: self.limit]])

    def _keep(self, kept: Tensor) -> None:
        """Moves the kept rows from beyond the limit into the places of those that go."""
        limit = self.limit
        is_kept = kept.new_zeros(self._filled).index_fill_(0, kept, 1)
        most = min(self._filled - limit, limit)
        targets = is_kept[:limit].argsort(stable=True)[:most]
        sources = limit + is_kept[limit:].argsort(descending=True, stable=True)[:most]
        sources = torch.where(is_kept[sources] == 1, sources, targets)
        self.table.move(sources, targets)
        self._ledger[:, targets] = self._ledger[:, sources]
        self._ledger, self._filled = self._ledger[:, :limit], limit

    def has_other_tasks(self, task: int) -> bool:
        return bool((self.table.rows.tensor("task_ids")[: self._filled] != task).any())

    def offer(self) -> Offer:
        self._thin()
        keys, sightings, shares = self._ledger.cpu()
        rows = sightings.nonzero()[:, 0]
        groups = self.table.rows.tensor("groups")[: self._filled].cpu()[rows]
        labels, which, kept = groups.unique(return_inverse=True, return_counts=True)
        passed, seen = (
            torch.zeros_like(kept).index_add(0, which, n[rows]) for n in (shares, sightings)
        )
        # The rows that passed, over how often a kept one came on average.
        sizes = (passed.double() * kept / seen).round().long()
        return Offer(
            self.table,
            rows,
            groups,
            keys[rows],
            Counter(dict(zip(labels.tolist(), sizes.tolist(), strict=True))),
        )

    def settled(self) -> "Pool":
        """A copy on the CPU with no spare rows, to send to another rank."""
        copy = Pool(self.limit, self.table.padding, self._salt)
        if self._filled > 0:
            self._thin()
            copy.table.samples = self.table.copy(self._filled, torch.device("cpu"))
            copy.table.ragged = self.table.ragged
            copy._ledger, copy._filled = self._ledger.cpu().clone(), self._filled
        return copy

    def merge(self, other: "Pool") -> None:
        """Takes in another rank's samples. Both pools must come from `settled`."""
        if len(other) > 0:
            self._append(other.table.rows, len(other))
            self.table.ragged |= other.table.ragged
            self._ledger = torch.cat([self._ledger, other._ledger], dim=1)
            self._thin()

    def state_dict(self) -> dict[str, Any]:
        return self.table.state_dict(self._filled) | {
            "limit": self.limit,
            "salt": self._salt,
            "ledger": self._ledger.clone(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], padding: Padding, like: Samples | None) -> "Pool":
        """The samples get the containers of ``like``, if those fit."""
        pool = cls(state["limit"], padding, state["salt"])
        pool.table.samples = like
        pool.table.load_state_dict(state, None)
        pool._filled = 0 if pool.table.samples is None else len(pool.table.samples)
        pool._ledger = state["ledger"].clone()
        return pool
