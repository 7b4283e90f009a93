"""Joining runs that were fitted apart."""

import shutil

import numpy as np
import pandas as pd
import pytest

import camels_train
from camels_train import Classifier, Regressor
from support.changed_runs import (
    EMBEDDINGS,
    LABELS,
    QUERIES,
    answers,
    assert_like_a_refit,
    contents,
    rows,
)
from support.fitted_runs import SMALL, TEST, Y, digits, trips


def test_three_sites_with_other_classes_become_one_run_that_knows_their_rows(command):
    site = np.where(Y[:900] < 3, 0, np.where(Y[:900] > 6, 2, np.arange(900) % 3))
    for number in range(3):
        own = np.flatnonzero(site == number)
        camels_train.fit(f"site{number}", (EMBEDDINGS[own], LABELS[own]), **SMALL)
    camels_train.rename("site0", "digit 0", "nought")
    camels_train.rename("site0", "nought", "digit 0")
    before = contents("site0")
    assert "Classes (10)" in command("merge all site0 site1 site2").stdout
    assert contents("site0") == before
    assert_like_a_refit(answers("all"), *rows(0, 900))
    assert "only its first stage" in command.error("undo all")

    stage = camels_train.learn("all", rows(800, 1000))
    assert (stage["known_rows"], stage["rows"]) == (100, 100)
    assert camels_train.forget("all", EMBEDDINGS[:200])["rows"] == 200
    assert_like_a_refit(answers("all"), *rows(200, 1000))


def test_tables_may_differ_in_order_categories_and_scale():
    north, south = trips(700, ("Oslo", "Bern")), trips(500, ("Rome", "Bern", None), 1)
    south = south.assign(km=2 * south["km"], fare=south["fare"] + 2 * south["km"].fillna(10)).iloc[
        :, ::-1
    ]
    both = pd.concat([north, south], ignore_index=True)
    merged, other, refit = (
        Regressor(**SMALL).fit(each.drop(columns="fare"), each["fare"])
        for each in (north, south, both)
    )
    test = trips(500, ("Oslo", "Rome", "Bern"), 2)
    fares = test.pop("fare")
    assert merged.merge(other).score(test, fares) > refit.score(test, fares) - 0.01


def test_tables_of_other_classes_score_within_a_point():
    low, high, both, test = (
        (frame.drop(columns="label"), frame["label"])
        for frame in (digits(range(5)), digits(range(5, 10)), digits(range(10)), digits(Y, TEST))
    )
    merged, other, refit = (Classifier(**SMALL).fit(*each) for each in (low, high, both))
    assert merged.merge(other).score(*test) >= refit.score(*test) - 0.01


def test_a_row_that_two_runs_learned_is_corrected_and_forgotten_in_both():
    x, y = rows(295, 600)
    first, second = Classifier(**SMALL).fit(*rows(0, 300)), Classifier(**SMALL)
    first.merge(second.fit(x, ["mistake", *y[1:]])).partial_fit(x[:1], y[:1])
    assert "mistake" not in first.classes_
    assert "forgot 10 rows" in first.forget(x[:5]).notes_[0]


def test_classes_that_one_run_joined_stay_joined():
    first, second = (Classifier(**SMALL).fit(*rows(start, start + 300)) for start in (0, 300))
    second.merge(first.rename("digit 3", "digit 8"))
    x, y = rows(0, 600)
    assert_like_a_refit(second.predict(QUERIES), x, np.where(y == "digit 3", "digit 8", y))


def test_two_functions_are_not_one_encoder():
    first, second = (
        Classifier(encoder, **SMALL).fit(*rows(0, 100)) for encoder in (lambda x: x, lambda x: -x)
    )
    with pytest.raises(ValueError, match="two functions"):
        first.merge(second)


def test_a_class_that_one_run_retired_stays_retired():
    first, second = (Classifier(**SMALL).fit(*rows(start, start + 300)) for start in (0, 300))
    assert "digit 5" not in second.merge(first.retire("digit 5")).predict(QUERIES)


@pytest.mark.parametrize(
    ("data", "settings", "reason"),
    [
        (rows(300, 600), {"seed": 1}, "--seed differ"),
        (rows(300, 600), {"random_features": 64}, "--random-features differ"),
        ((EMBEDDINGS[300:600], Y[300:600] + 0.5), {}, "the other a number"),
        ((EMBEDDINGS[300:600, :100], LABELS[300:600]), {}, "one takes"),
        (rows(0, 300), {}, "the same rows"),
        (None, {}, "go back to one run"),
    ],
)
def test_other_runs_are_refused_with_the_reason(command, data, settings, reason):
    camels_train.fit("a", rows(0, 300), **SMALL)
    if data is None:
        shutil.copytree("a", "b")
    else:
        camels_train.fit("b", data, **SMALL | settings)
    assert reason in command.error("merge out a b")
    assert not (command.folder / "out" / "fit.json").exists()


def test_other_columns_are_named(command):
    camels_train.fit("a", trips(200), label_column="fare", **SMALL)
    camels_train.fit("b", trips(200).rename(columns={"km": "miles"}), label_column="fare", **SMALL)
    assert "only one has the columns km" in command.error("merge out a b")
    assert "two or more" in command.error("merge out a")
    assert "already holds a run" in command.error("merge a a b")
