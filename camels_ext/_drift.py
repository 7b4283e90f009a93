"""How far embeddings have moved from their references."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

MOST_ROWS = 2048
_NEIGHBOURS = 10


class Drift(NamedTuple):
    """Each measure is 0 for an unchanged encoder.

    Attributes:
        embeddings: The mean of 1 − cos(a sample's embedding now, its stored one).
        cosines: The mean absolute change in the cosine of two samples from one task.
        neighbours: The share of a sample's ten nearest stored embeddings that it no longer finds,
            when its embedding of today searches the stored ones.
    """

    embeddings: float
    cosines: float
    neighbours: float


def measure(z: Tensor, z_ref: Tensor, task_ids: Tensor) -> Drift:
    now, then = F.normalize(z.double()), F.normalize(z_ref.double())
    is_self = torch.eye(len(z), dtype=torch.bool)
    before = then @ then.T
    changes = (now @ now.T - before)[(task_ids[:, None] == task_ids) & ~is_self].abs()
    count = min(_NEIGHBOURS, len(z) - 1)
    before.masked_fill_(is_self, -2)
    found = (now @ then.T).masked_fill_(is_self, -2).topk(count).indices
    # By similarity and not by index, so that a tie between two neighbours is no loss.
    is_lost = before.gather(1, found) < before.topk(count).values[:, -1:] - 1e-6
    return Drift(
        embeddings=(now - then).square().sum(dim=1).mean().item() / 2,
        cosines=changes.mean().item() if len(changes) else 0.0,
        neighbours=is_lost.double().mean().item() if count else 0.0,
    )
