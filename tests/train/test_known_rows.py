"""A row counts once, and rows that repeat by nature all count."""

import numpy as np
import pandas as pd
import pytest
import torch

import camels_train
from camels_train import Classifier
from camels_train.learner import known_rows
from camels_train.learner.fingerprints import Fingerprints
from support.fitted_runs import SMALL, trips

TINY = {"random_features": 16}


def measured(count, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(count, 4))).add_prefix("x")
    return frame.assign(label=random.integers(0, 2, count))


def survey(count, seed=0):
    """Of 24 distinct rows."""
    random = np.random.default_rng(seed)
    cells = {"size": ["S", "M", "L"], "city": ["Oslo", "Rome", "Graz", "Bern"], "label": [0, 1]}
    return pd.DataFrame({name: random.choice(values, count) for name, values in cells.items()})


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


def counts(tmp_path, first, later, **flags):
    camels_train.fit(tmp_path, first, **TINY)
    results = camels_train.learn(tmp_path, later, **flags)
    return results["rows"], results["known_rows"]


def test_an_overlap_leaves_the_model_that_the_new_rows_alone_would(command):
    frame = trips(900).assign(label=lambda f: f["fare"] > 1040)
    frame["city"] = frame["city"].mask(frame.index.isin([400, 450, 500]), "Bern")
    frame[:600].to_csv("first.csv", index=False)
    frame[600:].to_csv("new.csv", index=False)
    pd.concat([shuffled(frame[350:600]), frame[600:]]).iloc[:, ::-1].to_parquet("both.parquet")
    for run, later in [("plain", "new.csv"), ("overlap", "both.parquet")]:
        command(f"fit {run} --data first.csv --random-features 32")
        said = command(f"learn {run} --data {later}").stdout
    assert "Stage 2 learned 300 rows.\nIt knew 250 further rows already" in said
    plain, overlap = (camels_train.load(run) for run in ("plain", "overlap"))
    assert "Bern" not in overlap.inputs.kinds["city"]["values"]
    torch.testing.assert_close(*(m.predict(frame[:300]).confidence for m in (plain, overlap)))


@pytest.mark.parametrize("known", [1, 200])
@pytest.mark.parametrize("shape", [(4,), (128,)])
def test_arrays_are_known_again_in_another_precision(tmp_path, shape, known):
    x, y = np.random.default_rng(0).normal(size=(500, *shape)), np.arange(500) % 3
    later = x[300 - known :][::-1].astype(np.float32), y[300 - known :][::-1]
    assert counts(tmp_path, (x[:300], y[:300]), later) == (200, known)


def test_data_with_no_new_row_adds_no_stage(tmp_path):
    frame = measured(200)
    assert counts(tmp_path, frame, frame[:50]) == (0, 50)
    assert len(camels_train.evaluate(tmp_path, frame)["scores"]) == 1
    with pytest.raises(ValueError, match="Stage 1 has learned this data already"):
        camels_train.learn(tmp_path, shuffled(frame))
    assert camels_train.learn(tmp_path, frame, known_rows="learn")["rows"] == 200


def test_an_estimator_learns_nothing_from_a_second_pass():
    frame = measured(300)
    x, y = frame.drop(columns="label"), frame["label"]
    model = Classifier(**SMALL).fit(x, y)
    before = model.predict_proba(x)
    for rows in (slice(None), slice(40)):
        np.testing.assert_array_equal(model.partial_fit(x[rows], y[rows]).predict_proba(x), before)


def test_a_row_is_known_after_a_column_has_been_filled_in_others(tmp_path):
    frame = measured(400).assign(late=lambda f: f["x0"].where(f.index >= 250))
    assert counts(tmp_path, frame[:200], frame[100:300]) == (100, 100)
    assert camels_train.learn(tmp_path, shuffled(frame))["known_rows"] == 300


@pytest.mark.parametrize(
    "ids",
    [
        lambda frame, start: frame,
        lambda frame, start: frame.assign(id=range(len(frame))),
        lambda frame, start: frame.assign(order_id=range(start, start + len(frame))),
    ],
    ids=["none", "anew in each file", "going on"],
)
def test_rows_that_repeat_by_nature_are_all_learned(tmp_path, ids):
    assert counts(tmp_path, ids(survey(500), 0), ids(survey(400, 1), 500)) == (400, 0)


@pytest.mark.parametrize(
    ("name", "form"), [("id", int), ("ticket", "T-{}".format), ("Kunde Nr", float)]
)
def test_an_id_column_tells_an_overlap_from_repeats(tmp_path, name, form):
    frame = survey(900).assign(**{name: list(map(form, range(900)))})
    assert counts(tmp_path, frame[:500], shuffled(frame[300:])) == (400, 200)


def test_a_stated_id_column_is_no_input_and_counts_within_a_file(tmp_path):
    frame, notes = survey(300).assign(who=np.arange(300) ** 2 / 7), []
    first = camels_train.fit(tmp_path, pd.concat([frame, frame[:40]]), id_column="who", **TINY)
    assert (first["rows"], first["known_rows"]) == (300, 40)
    assert first.model.inputs.columns == ["size", "city"]
    frame.loc[:9, "label"] = 1 - frame.loc[:9, "label"]
    frame.loc[10:19, "city"] = "Lyon"
    stage = camels_train.learn(tmp_path, frame, on_note=notes.append)
    assert (stage["corrected_rows"], stage["rows"]) == (10, 10)
    assert "10 rows with a known 'who' and other values" in " ".join(notes)
    with pytest.raises(ValueError, match="--id-column names 'who'"):
        camels_train.learn(tmp_path, survey(50))


@pytest.mark.parametrize("step", [1, -1], ids=["oldest first", "newest first"])
def test_an_export_in_order_shows_its_overlap_without_ids(tmp_path, step):
    frame = survey(900)
    assert counts(tmp_path, frame[:500][::step], frame[300:][::step]) == (400, 200)


def test_row_numbers_that_start_anew_do_not_hide_an_overlap(tmp_path):
    frame = measured(500)
    first, later = (each.assign(id=range(300)) for each in (frame[:300], shuffled(frame[200:])))
    assert counts(tmp_path, first, later) == (200, 100)


def test_known_ids_with_changed_cells_stop_the_stage_unless_they_could_number_rows(tmp_path):
    frame = measured(300).assign(trip_id=range(50_000, 50_300))
    with pytest.raises(ValueError, match="300 of those have other values"):
        counts(tmp_path, frame, frame.round(2))


def test_one_row_that_comes_again_is_known_where_rows_seldom_repeat(tmp_path):
    frame = (1000 * measured(300)).round()
    assert counts(tmp_path, frame, frame[:1]) == (0, 1)


def test_detailed_rows_under_new_ids_stop_the_stage(tmp_path):
    frame = measured(500)
    first, later = frame[:300].assign(id=range(300)), frame[200:].assign(id=range(300, 600))
    with pytest.raises(ValueError, match=r"100 rows differ .* only in 'id'.* --known-rows skip"):
        counts(tmp_path, first, later)
    assert camels_train.learn(tmp_path, later, known_rows="skip")["known_rows"] == 100


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize(("before", "after"), [("2024-01-31", "2024-02-29"), (None, 1.5)])
def test_an_export_date_or_a_filled_column_does_not_hide_an_overlap(
    tmp_path, before, after, has_ids
):
    frame = measured(500).assign(**{"id": range(500)} if has_ids else {})
    first, later = frame[:300].assign(extra=before), shuffled(frame[200:]).assign(extra=after)
    with pytest.raises(
        ValueError, match=r"100 rows differ .* constant, empty .* --known-rows skip"
    ):
        counts(tmp_path, first, later)
    assert camels_train.learn(tmp_path, later, known_rows="skip")["rows"] == 200


def test_a_month_column_does_not_make_repeats_an_overlap(tmp_path):
    first, later = survey(500).assign(month=1), survey(400, 1).assign(month=2)
    assert counts(tmp_path, first, later) == (400, 0)


def test_snapshots_of_the_same_customers_stop_the_stage_and_a_few_changes_do_not(tmp_path):
    frame = survey(900).assign(customer_id=range(900))
    moved = frame.assign(city=frame["city"].mask(frame.index % 10 == 0, "Lyon"))
    with pytest.raises(ValueError, match=r"50 of those have other values.* --known-rows learn"):
        counts(tmp_path, frame[:500], moved[:500])
    assert camels_train.learn(tmp_path, moved[400:])["known_rows"] == 90


def test_an_id_that_many_rows_share_is_not_taken_for_the_rows(tmp_path):
    first, later = (survey(400, seed).assign(store_id=np.arange(400) % 5) for seed in (0, 1))
    assert camels_train.fit(tmp_path, first, ignore_columns="store_id", **TINY)["rows"] == 400
    assert camels_train.learn(tmp_path, later)["rows"] == 400


def find(old, new, policy="auto"):
    def fingerprints(numbers):
        contents = np.asarray(numbers).astype(np.uint64) * np.uint64(0x2545F4914F6CDD1D) + 1
        return Fingerprints(contents, contents, np.zeros_like(contents), np.zeros_like(contents))

    return known_rows.find(fingerprints(old), fingerprints(new), [], policy, False).mask


@pytest.mark.parametrize("seed", range(40))
def test_fresh_rows_of_any_distribution_are_never_taken_for_known_ones(seed):
    random = np.random.default_rng(seed)
    kinds = int(10 ** random.uniform(0.3, 4))
    shares = np.arange(1, kinds + 1) ** -random.uniform(0, 2)
    sizes = random.integers(1, 10 ** random.uniform(1, 3.7, 2))
    old, new = (random.choice(kinds, size, p=shares / shares.sum()) for size in sizes)
    for arrange in (np.asarray, np.sort):
        assert not find(arrange(old), arrange(new)).any()


@pytest.mark.parametrize("sizes", [(300, 200), (200, 500), (80, 80)])
def test_rows_that_go_round_in_turn_are_not_an_overlap(sizes):
    assert not find(np.arange(sizes[0]) % 6, (1 + np.arange(sizes[1])) % 6).any()


@pytest.mark.parametrize("seed", range(5))
def test_stock_phrases_stay_when_an_overlap_goes(seed):
    random = np.random.default_rng(seed)
    rows = np.where(random.random(3000) < 0.4, random.integers(0, 10, 3000), 10 + np.arange(3000))
    new = random.permutation(rows[1500:])
    is_known = find(rows[:2000], new)
    assert set(new[is_known & (new >= 10)]) == {row for row in rows[1500:2000] if row >= 10}
    assert (new[~is_known] < 10).sum() == pytest.approx((rows[2000:] < 10).sum(), rel=0.12)


def test_an_unclear_overlap_stops_and_names_the_flags():
    random = np.random.default_rng(0)
    rows = random.integers(0, 3000, 3000)
    old, new = rows[:2000], random.permutation(rows[1000:])
    with pytest.raises(ValueError, match="--id-column, or --known-rows skip or --known-rows learn"):
        find(old, new)
    assert find(old, new, "skip").sum() >= 1000
    assert not find(old, new, "learn").any()


@pytest.mark.parametrize(("has_ids", "size"), [(False, 15), (True, 23)])
def test_a_fingerprint_has_the_stated_bytes_and_the_runs_own_salt(tmp_path, has_ids, size):
    frame, found = measured(100).assign(**{"id": range(100)} if has_ids else {}), []
    for run in (tmp_path / "a", tmp_path / "b"):
        camels_train.fit(run, frame, **TINY)
        found.append(torch.load(run / "model-1" / "sums-1.pt")["seen"]["ledger"])
    assert sum(each.nbytes for each in found[0].values() if torch.is_tensor(each)) == 100 * size
    assert not torch.isin(found[0]["inputs"], found[1]["inputs"]).any()
