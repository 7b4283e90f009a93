"""Choosing the samples that best stand for their class, by their embeddings."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.memory import _balance

# Samples are chosen from a random pool of this many times the room, within these bounds per class.
POOL_FACTOR = 10
_LARGEST_POOL = 1024
_MOST_PICKS = 256  # beyond that, random samples cover as well


def _greedy_medoids(z: Tensor, count: int) -> Tensor:
    """Each pick most lowers the summed distance of all rows from their nearest pick."""
    unit = F.normalize(z)
    distances = (2 - 2 * unit @ unit.T).clamp_(min=0).sqrt_().nan_to_num_(nan=2.0)
    nearest, taken = z.new_full((len(z),), 2.0), z.new_zeros(len(z))
    picks = torch.empty(count, dtype=torch.int64)
    for index in range(count):
        picks[index] = pick = (torch.minimum(distances, nearest).sum(dim=1) + taken).argmin()
        nearest, taken[pick] = torch.minimum(nearest, distances[pick]), torch.inf
    return picks


def covering_keys(
    keys: Tensor, classes: Tensor, capacity: int, embed: Callable[[Tensor], Any]
) -> Tensor:
    """Reorders each class's random keys, so that the samples that cover it best get the lowest.

    The memory keeps the lowest keys, so whatever share of a class remains later still covers it.
    ``embed`` gives the embeddings of some rows.
    """
    order = _balance.sorted_by(classes, keys.argsort())
    groups = order.split(classes.unique(return_counts=True)[1].tolist())
    room = -(-capacity // len(groups))
    pools = [rows[: min(POOL_FACTOR * room, _LARGEST_POOL)] for rows in groups]
    embeddings = embed(torch.cat(pools)).float().cpu().split([len(pool) for pool in pools])
    dealt = keys.clone()
    for pool, z in zip(pools, embeddings, strict=True):
        with torch.autocast("cpu", enabled=False):
            picks = _greedy_medoids(z, min(room, len(pool), _MOST_PICKS))
        others = torch.ones(len(pool), dtype=torch.bool).index_fill_(0, picks, False)
        dealt[torch.cat([pool[picks], pool[others]])] = keys[pool]
    return dealt
