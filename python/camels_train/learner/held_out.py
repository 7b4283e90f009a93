"""Which rows of a table are held out. The same ones are, whatever the order and the stages."""

import zlib

import numpy as np
import torch
from torch import Tensor

from camels_train.data import Samples, labels
from camels_train.data.inputs import Array
from camels_train.data.source import Part
from camels_train.learner.fingerprints import blocks_of, canonical

SHARE = 1 / 8


def _mixed(numbers: Array) -> Array:
    """The last steps of SplitMix64. It leaves 0 at 0."""
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return numbers


def by_contents(part: Part, samples: Samples, repeats: Array, seed: int) -> Tensor:
    """``repeats`` counts each row's equals before it, so that not all are held out together."""
    cells = (_mixed(canonical(block).view(np.uint64)) for block in blocks_of(part, samples))
    tickets = np.concatenate([each.sum(axis=1) for each in cells])
    if isinstance(part.y, labels.Labels):
        names = [zlib.crc32(name.encode(errors="replace")) for name in part.y.names]
        tickets += np.array(names, np.uint64)[part.y.codes]
    else:
        tickets += canonical(part.y).view(np.uint64)
    tickets = _mixed(_mixed(tickets + np.uint64(seed)) + repeats.astype(np.uint64))
    return torch.from_numpy(tickets < SHARE * 2.0**64)
