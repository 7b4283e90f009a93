"""How far embeddings have moved from their references."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext import _snapshot, _tokens
from camels_ext._anchoring import TokenAnchor
from camels_ext._encoding import Network
from camels_ext.memory import ReplayMemory

_MOST_ROWS = 2048
_MOST_SAMPLES_OF_TOKENS = 256
_NEIGHBOURS = 10


class Drift(NamedTuple):
    """Each measure is 0 for an unchanged encoder.

    Where tokens are anchored, each standardised token counts as a sample. A sentence encoder is
    still measured on its sentences' embeddings, since those are what an index holds.

    Attributes:
        embeddings: The mean of 1 − cos(a sample's embedding now, its stored one).
        cosines: The mean absolute change in the cosine of two samples from one task.
        neighbours: The share of a sample's ten nearest stored embeddings that it no longer finds,
            when its embedding of today searches the stored ones.
    """

    embeddings: float
    cosines: float
    neighbours: float


def _at_most(count: int, most: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]


def of_memory(memory: ReplayMemory, network: Network, anchor: TokenAnchor) -> Drift:
    """Embeds some of the stored samples again."""
    on_tokens = anchor.is_in_use and not (network.reader and network.reader.gives_sentences)
    slots = _at_most(len(memory), _MOST_SAMPLES_OF_TOKENS if on_tokens else _MOST_ROWS)
    now: Any = _snapshot.take(network, memory.gather, slots, with_tokens=on_tokens)
    if not now["z_ref"].isfinite().all():
        raise ValueError("the encoder gave NaN or infinity for some samples")
    stored: Any = memory.table.rows.columns
    tasks = stored["task_ids"].cpu()[slots]
    if not on_tokens:
        return _measure(now["z_ref"], stored["z_ref"][slots].cpu(), tasks)

    z, z_ref = [], []
    for slot, sample in zip(slots.tolist(), now["tokens"], strict=True):
        then = _tokens.restore(stored["tokens"][slot], "cpu")
        some = _at_most(len(then), _MOST_ROWS // len(slots))
        z.append(anchor.standard.apply(_tokens.restore(sample, "cpu")[some]))
        z_ref.append(anchor.standard.apply(then[some]))
    counts = torch.tensor([len(each) for each in z])
    return _measure(torch.cat(z), torch.cat(z_ref), tasks.repeat_interleave(counts))


def _measure(z: Tensor, z_ref: Tensor, task_ids: Tensor) -> Drift:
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
