"""Weights of rows, and their fading under a half-life."""

import numpy as np
import pandas as pd
import pytest

import camels_train
from camels_train import Classifier, Regressor
from support.changed_runs import answers, assert_like_a_refit, rows
from support.fitted_runs import SMALL

TINY = {"random_features": 32}


def points(count, seed, flipped=False):
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(count, 3)), columns=list("abc"))
    return frame.assign(label=np.where((frame["a"] > 0) ^ flipped, "up", "down"))


def accuracy(run, frame):
    return np.mean(answers(run, frame.drop(columns="label")) == frame["label"])


def test_a_weight_column_decides_between_labels_and_is_no_input(command):
    light, heavy = points(600, 0).assign(w=1), points(300, 1, flipped=True).assign(w=10)
    pd.concat([light, heavy]).to_csv("rows.csv", index=False)
    command("fit run --data rows.csv --weight-column w --random-features 32")
    assert accuracy("run", points(300, 2, flipped=True)) > 0.9


def test_weights_hold_across_stages_and_zero_leaves_a_row_out(tmp_path):
    weights = np.random.default_rng(0).choice([0, 1, 5], 800)
    first = camels_train.fit(tmp_path, rows(0, 400), weights=weights[:400], **SMALL)
    assert first["rows"] == np.count_nonzero(weights[:400])
    camels_train.learn(tmp_path, rows(400, 800), weights=weights[400:])
    assert_like_a_refit(answers(tmp_path), *rows(0, 800), weights)


def test_a_weighted_mean_is_predicted():
    x, y = np.tile([[0.0], [1.0]], (400, 1)), np.tile([0.0, 0.0, 10.0, 10.0], 200)
    model = Regressor(**TINY).fit(x, y, sample_weight=np.where(y > 0, 3, 1))
    np.testing.assert_allclose(model.predict(x[:2]), 7.5, atol=0.1)


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
def test_a_bad_weight_is_named(bad):
    weights = np.ones(50)
    weights[7] = bad
    with pytest.raises(ValueError, match="7"):
        Classifier(**TINY).fit(*rows(0, 50), sample_weight=weights)


@pytest.mark.parametrize(("half_life", "low", "high"), [(0, 0, 0.1), (150, 0.9, 1)])
def test_a_half_life_follows_a_change(tmp_path, half_life, low, high):
    camels_train.fit(tmp_path, points(2000, 0), half_life=half_life, **TINY)
    camels_train.learn(tmp_path, points(700, 1, flipped=True))
    assert low <= accuracy(tmp_path, points(300, 2, flipped=True)) <= high


def test_fading_does_not_depend_on_how_rows_are_cut_into_stages():
    whole, staged = (Classifier(half_life=300, **SMALL) for _ in range(2))
    whole.fit(*rows(0, 900))
    for start in range(0, 900, 300):
        staged.partial_fit(*rows(start, start + 300))
    for ours, theirs in zip(
        *(each.learner_.network.head.input_moments() for each in (staged, whole)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
