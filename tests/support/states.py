"""Saving and comparing state dicts."""

import io

import torch
from torch.utils._pytree import tree_flatten


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same(first, second):
    """Unlike torch's own comparison, it takes strings and None too."""
    (ours, structure), (theirs, other) = tree_flatten(first), tree_flatten(second)
    assert structure == other
    for one, another in zip(ours, theirs, strict=True):
        if torch.is_tensor(one):
            torch.testing.assert_close(one, another, rtol=0, atol=0, equal_nan=True)
        else:
            assert one == another
