"""Which rows are held out, where their embeddings do not decide that."""

import zlib

import numpy as np
import torch
from torch import Tensor

from camels_train.data import labels
from camels_train.data.inputs import Array
from camels_train.learner.fingerprints import Identities, canonical, mixed

SHARE = 1 / 8
_STRETCH = 1 / 4  # of the half-life


def by_contents(rows: Identities, y: labels.Labels | Array, repeats: Array, seed: int) -> Tensor:
    """For a table. The same rows are held out, whatever the order and the stages.

    ``repeats`` counts each row's equals before it, so that not all are held out together.
    """
    cells = (mixed(canonical(block).view(np.uint64)) for block in rows.blocks())
    tickets = np.concatenate([each.sum(axis=1) for each in cells])
    if isinstance(y, labels.Labels):
        each = (own if isinstance(own, str) else "\n".join(sorted(own)) for own in y.of_each_code())
        names = [zlib.crc32(name.encode(errors="replace")) for name in each]
        tickets += np.array(names, np.uint64)[y.codes]
    else:
        tickets += canonical(y).view(np.uint64)
    tickets = mixed(mixed(tickets + np.uint64(seed)) + repeats.astype(np.uint64))
    return torch.from_numpy(tickets < SHARE * 2.0**64)


def by_time(positions: Array, half_life: float) -> Tensor:
    """For data that drifts: whole stretches, since a row's neighbours would give it away."""
    stretches = np.floor(positions / max(_STRETCH * half_life, 1))
    return torch.from_numpy(stretches % round(1 / SHARE) == 1)
