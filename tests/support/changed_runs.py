"""Rows for the tests that change a run, and ways to compare it with a plain refit."""

from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import camels_train
from camels_train import Classifier
from support.fitted_runs import SMALL, X, Y

_PROJECTED = (X - 5) @ np.random.default_rng(0).normal(size=(64, 128))
EMBEDDINGS = (_PROJECTED / np.linalg.norm(_PROJECTED, axis=1, keepdims=True)).astype(np.float32)
LABELS = np.array([f"digit {y}" for y in Y])
QUERIES = EMBEDDINGS[1200:]


def rows(start, stop):
    return EMBEDDINGS[start:stop], LABELS[start:stop]


def answers(run, x=QUERIES):
    return np.array(camels_train.load(run).predict(x).labels)


def assert_like_a_refit(found, x, y, weights=None):
    refit = Classifier(**SMALL).fit(x, y, sample_weight=weights)
    assert np.mean(found == refit.predict(QUERIES)) >= 0.99


def contents(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in found}


def stored_tensors(folder):
    leaves = (leaf for path in Path(folder).rglob("*.pt") for leaf in tree_leaves(torch.load(path)))
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]
