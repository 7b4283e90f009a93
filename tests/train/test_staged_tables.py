"""A table that is learned in stages ends where one that is learned at once does."""

import numpy as np
import pandas as pd
import pytest

import camels_train
from camels_train import Classifier, Regressor
from camels_train.data.table import raw
from camels_train.learner.columns.scales import scale_of
from camels_train.learner.histogram import Histogram
from random_tables import TWISTS, random_table
from support.fitted_runs import SMALL

pytestmark = pytest.mark.filterwarnings("ignore:.*(read as|Left out)")


def learned(stages, kind=Classifier, **settings):
    model = kind(**{"random_features": 256} | settings)
    for stage in stages:
        model.partial_fit(stage.drop(columns="label"), stage["label"])
    return model


def score(model, test):
    return model.score(test.drop(columns="label"), test["label"])


@pytest.mark.parametrize("twist", TWISTS)
def test_stages_in_either_order_end_within_a_point_of_all_at_once(twist):
    table = random_table(twist, seed=0, test_rows=6000)
    at_once = score(learned([table.whole]), table.test)
    assert at_once > table.test["label"].value_counts(normalize=True).max() + 0.05
    for stages in (table.stages, table.stages[::-1]):
        assert score(learned(stages), table.test) > at_once - 0.01


@pytest.mark.parametrize("cell", [999999999, -999, 1e36])
@pytest.mark.parametrize("stage", [0, -1])
def test_a_wild_cell_costs_nothing_in_any_stage(stage, cell):
    table = random_table("plain", seed=1, rows=1500)
    for frame in (*table.stages, table.test):
        frame["x0"] = (frame["x0"] - table.test["x0"].mean()) / table.test["x0"].std()
    clean = score(learned(table.stages), table.test)
    table.stages[stage].iloc[3, 0] = cell
    assert score(learned(table.stages), table.test) > clean - 0.005


def test_a_stored_run_follows_its_columns_as_the_estimator_does(tmp_path):
    table = random_table("scales grow", seed=0, rows=900, test_rows=200)
    table.stages[0]["x3"] = np.nan
    first = camels_train.fit(tmp_path, table.stages[0], **SMALL).model.predict(table.test)
    notes = []
    for stage in table.stages[1:]:
        camels_train.learn(tmp_path, stage, test=table.test, on_note=notes.append)
    assert notes.count("  New inputs: x3") == 1
    found = camels_train.load(tmp_path).predict(table.test)
    expected = learned(table.stages, **SMALL).predict_proba(table.test).max(axis=1)
    np.testing.assert_allclose(found.confidence, expected, atol=1e-4)
    assert camels_train.load(tmp_path, stage=1).predict(table.test).labels == first.labels
    scores = camels_train.evaluate(tmp_path, table.test)["scores"]
    assert scores[0] == np.mean(np.array(first.labels, int) == table.test["label"])


def shops(numbers):
    return pd.DataFrame({"shop": [f"s{n}" for n in numbers], "label": [n % 3 for n in numbers]})


def test_a_column_that_looked_like_names_is_learned_once_it_repeats():
    first, later = shops(range(12)).assign(size=1.5), shops([*range(40)] * 15).assign(size=2.5)
    assert score(learned([first, later], known_rows="learn"), later) == 1


def scored(count, seed):
    x = np.random.default_rng(seed).normal(size=(count, 2))
    return pd.DataFrame({"noise": x[:, 0], "score": 50 + 9 * x[:, 1], "label": x[:, 1] > 0})


@pytest.mark.parametrize(
    "at_first",
    [
        lambda frame: frame.drop(columns="score"),
        lambda frame: frame.assign(score="unknown"),
        lambda frame: frame.assign(score=[51.25] + [None] * 199),
    ],
    ids=["absent", "a placeholder", "one cell"],
)
def test_numbers_that_come_only_later_are_learned(tmp_path, at_first):
    first, later, test = at_first(scored(200, 0)), scored(600, 1), scored(500, 2)
    camels_train.fit(tmp_path, first, **SMALL)
    first.to_csv(tmp_path / "old.csv", index=False)
    assert camels_train.learn(tmp_path, later, test=test)["test"]["score"] > 0.97
    assert camels_train.learn(tmp_path, first[10:60])["known_rows"] == 50
    assert len(camels_train.load(tmp_path).predict(tmp_path / "old.csv").labels) == 200
    assert camels_train.evaluate(tmp_path, test)["scores"][0] < 0.6


def test_codes_that_were_named_as_categories_stay_those():
    first = scored(40, 0).assign(zip=range(1000, 1040))
    later = scored(400, 1).assign(zip=1000 + np.arange(400) % 40)
    model = learned([first, later], category_columns=["zip"])
    assert len(model.learner_.inputs.kinds["zip"]["values"]) == 40


def test_codes_that_were_distinct_at_first_are_learned_once_they_repeat():
    first = scored(30, 0).assign(store_id=range(30), score=0.0)
    later = scored(600, 1).assign(store_id=np.arange(600) % 30, score=0.0)
    later["label"] = later["store_id"] > 14
    assert score(learned([first, later]), later) > 0.95


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("seed", range(10))
def test_small_batches_keep_the_levels_of_a_column_apart(seed, size):
    random, histogram = np.random.default_rng(seed), Histogram.empty()
    values = random.choice(random.normal([0, 3, 6], 0.3), 240, p=[0.6, 0.3, 0.1])
    for batch in values.reshape(-1, size):
        histogram = histogram.plus(batch)
        if histogram.rows > 40:
            spread = values[: histogram.rows].std()
            assert scale_of(histogram, 5).spread == pytest.approx(spread, rel=0.25)


def test_the_most_frequent_categories_keep_the_room(monkeypatch):
    monkeypatch.setattr(raw, "MOST_CATEGORIES", 10)
    later = shops([*range(10, 20)] * 40)
    model = learned([shops([*range(10)] * 6), later])
    assert model.learner_.inputs.kinds["shop"]["values"] == [f"s{n}" for n in range(10, 20)]
    assert score(model, later) == 1


def test_many_categories_share_the_entries_of_an_embedding():
    z = learned([shops([*range(600)] * 5)], random_features=8).embed(shops([0, 0, 1]))
    assert z.shape == (3, 256)
    np.testing.assert_allclose(z @ z[0], [1, 1, 0])


def readings(width, rows, seed):
    random = np.random.default_rng(seed)
    y = random.integers(0, 4, rows)
    noise = random.normal(size=(rows, width))
    return {
        "level": ((1 + y[:, None]) * (1 + 0.2 * noise), y),
        "loudness": (1.4 ** y[:, None] * noise, y // 2),
        "length": (1.15 ** y[:, None] * noise, y // 2),
        "units": ((noise + 4 * np.eye(width)[y]) * np.where(np.arange(width) > 117, 1e3, 1), y),
        "offset": (1000 + noise + 4 * np.eye(width)[y], y),
    }


@pytest.mark.parametrize("kind", ["level", "loudness", "length", "offset", "units"])
def test_a_wide_array_of_readings_is_learned_as_a_narrower_one_is(kind):
    scores = [
        Classifier(random_features=256).fit(*readings(width, 1000, 0)[kind]).score(*test[kind])
        for width in (127, 128)
        for test in [readings(width, 1000, 1)]
    ]
    assert scores[1] > max(scores[0] - 0.02, 0.7)


def test_rows_that_looked_like_embeddings_become_columns_when_one_grows():
    def rows(count, size, seed):
        x = np.random.default_rng(seed).normal(size=(count, 128))
        return x * np.r_[size, np.ones(127)], (x[:, 1] + x[:, 2] > 0)

    stages, test = [rows(600, 1, 0), rows(600, 1e4, 1)], rows(4000, 1e4, 2)
    staged = Classifier(**SMALL).fit(*stages[0])
    assert "taken as embeddings" in " ".join(staged.notes_)
    at_once = Classifier(**SMALL).fit(*map(np.concatenate, zip(*stages, strict=True)))
    assert staged.partial_fit(*stages[1]).score(*test) > max(at_once.score(*test) - 0.01, 0.85)


def test_a_number_is_followed_through_growing_scales():
    def rows(size, seed):
        x = np.random.default_rng(seed).normal(size=(500, 3)) * [size, 1, 1]
        return pd.DataFrame(x).add_prefix("x").assign(label=x[:, 0] / 100 + np.sin(x[:, 1]))

    stages = [rows(size, seed) for seed, size in enumerate([0.1, 10, 300])]
    assert score(learned(stages, Regressor), rows(200, 9)) > 0.995


@pytest.mark.parametrize("seed", range(5))
def test_a_histogram_keeps_the_spread_of_any_batches_and_no_lone_value(seed):
    random = np.random.default_rng(seed)
    values = random.normal(10 ** random.uniform(0, 9), 10 ** random.uniform(-2, 2), 4000)
    histogram = Histogram.empty()
    for batch in np.split(values, np.sort(random.integers(0, 4000, 30))):
        histogram = histogram.plus(batch)
    scale = scale_of(histogram, 5)
    assert (histogram.rows, np.isin(values, histogram.values).any()) == (4000, False)
    assert len(histogram.bins) < 200
    assert scale.spread == pytest.approx(values.std(), rel=0.03)
    assert scale.centre == pytest.approx(values.mean(), abs=0.03 * values.std())


@pytest.mark.parametrize(
    ("values", "is_wild"),
    [
        ([*range(100)] + [-999] * 150, (True, False)),
        ([*range(1000), 1e9, 1e7, -1e5], (True, True)),
        ([0] * 990 + [1] * 10, (False, False)),
        ([*range(10)] * 20 + [*range(1000, 3000, 20)], (False, False)),
    ],
)
def test_far_values_are_wild_if_they_are_rare_or_one_code(values, is_wild):
    scale = scale_of(Histogram.empty().plus(np.array(values, float)), 5)
    assert scale.spread > 0
    assert (scale.is_wild_below, scale.is_wild_above) == is_wild


def test_days_beyond_those_learned_count_as_the_last():
    """Whole weeks later, only the time itself and the place in the year differ."""
    random = np.random.default_rng(0)
    when = pd.Timestamp("2019-03-01") + pd.to_timedelta(random.integers(0, 16 * 86_400, 2000), "s")
    frame = pd.DataFrame({"when": when, "km": random.uniform(1, 9, 2000)})
    model = Regressor(random_features=64).fit(frame, frame["km"] + random.normal(size=2000))
    last = frame[frame["when"] > "2019-03-11"]
    soon, late = (
        model.predict(last.assign(when=last["when"] + pd.Timedelta(weeks=n))) for n in (1, 9)
    )
    np.testing.assert_allclose(soon, late, atol=1e-3)
