"""Undoing, correcting, renaming and retiring, and random sequences of all changes."""

import json
import pickle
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
from support.fitted_runs import SMALL, X, digits, trips
from support.kills import states_during


@pytest.fixture
def run(tmp_path):
    camels_train.fit(tmp_path / "run", rows(0, 500), **SMALL)
    return tmp_path / "run"


def changes(run):
    return [stage["change"] for stage in json.loads((run / "fit.json").read_text())["stages"]]


def test_a_bad_batch_is_undone_and_may_come_again_put_right(run):
    before = camels_train.load(run).predict(QUERIES)
    shifted = camels_train.learn(run, (EMBEDDINGS[500:900], ["oops", *LABELS[500:899]]))
    assert "`camels undo` takes them back" in repr(shifted)
    assert "took back the learning of 400 rows" in repr(camels_train.undo(run))
    after = camels_train.load(run).predict(QUERIES)
    assert after.labels == before.labels
    np.testing.assert_array_equal(after.confidence, before.confidence)
    assert not any(b"oops" in content for content in contents(run).values())

    mended = camels_train.learn(run, rows(500, 900))
    assert mended["rows"] == 400
    assert "undo" not in repr(mended)
    assert_like_a_refit(answers(run), *rows(0, 900))
    assert changes(run) == ["learn", "learn", "undo", "learn"]


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_undo_reaches_as_far_as_its_depth_and_keeps_no_more(tmp_path, depth):
    camels_train.fit(tmp_path, rows(0, 200), undo_depth=depth, **SMALL)
    for start in range(200, 600, 100):
        camels_train.learn(tmp_path, rows(start, start + 100))
    assert len(list(tmp_path.rglob("sums-*"))) == 1 + depth
    for _ in range(depth):
        camels_train.undo(tmp_path)
    with pytest.raises(ValueError, match="Nothing can be undone"):
        camels_train.undo(tmp_path)
    assert_like_a_refit(answers(tmp_path), *rows(0, 600 - 100 * depth))
    assert [each["removed"] for each in camels_train.history(tmp_path)].count("undone") == depth


def test_the_commands(command):
    digits(range(6))[:400].to_csv("first.csv", index=False)
    digits(range(6))[400:].to_csv("later.csv", index=False)
    command("fit run --data first.csv --random-features 64")
    assert "only its first stage" in command.error("undo run")
    command("learn run --data later.csv")
    assert "renamed the class 'one' to 'uno'" in command("rename run one uno").stdout
    assert "took back the renaming" in command("undo run").stdout
    assert "What remains of it" in command("forget run --class five").stdout
    assert "Removed what was kept" in command("undo run --drop").stdout
    assert len(list(command.folder.rglob("sums-*"))) == 1
    assert "keeps no earlier state" in command.error("undo run")
    assert "forgot 3" in command("forget run --data later.csv").stdout
    assert "cannot be undone" not in command("forget run --data later.csv").stdout
    assert "erases what undo would need" in command.error("undo run")

    assert "Did you mean 'zero'?" in command.error("rename run zeor nil")
    assert "retired already" in command.error("forget run --class five")
    assert "either the rows" in command.error("forget run")
    assert "no run of `camels fit`" in command.error("undo .")


def test_a_known_row_with_a_new_label_is_a_correction(tmp_path):
    x, y = rows(0, 800)
    camels_train.fit(tmp_path, (x, np.where(np.arange(800) < 150, "mistake", y)), **SMALL)
    stage = camels_train.learn(tmp_path, rows(0, 900))
    assert (stage["corrected_rows"], stage["known_rows"], stage["rows"]) == (150, 650, 100)
    assert "mistake" not in stage.model.classes
    assert_like_a_refit(answers(tmp_path), *rows(0, 900))


def test_one_row_may_be_corrected_and_corrected_back(run):
    for label in ("digit 7", LABELS[0]):
        stage = camels_train.learn(run, (EMBEDDINGS[:1], [label]))
        assert (stage["corrected_rows"], stage["rows"]) == (1, 0)
    assert_like_a_refit(answers(run), *rows(0, 500))


def test_a_number_is_corrected():
    frame = trips(600)
    fares = frame.pop("fare")
    model = Regressor(**SMALL).fit(frame, fares + 30 * (frame.index < 100))
    model.partial_fit(frame[:100], fares[:100])
    refit = Regressor(**SMALL).fit(frame, fares)
    assert np.abs(model.predict(frame) - refit.predict(frame)).mean() < 0.05


def test_equal_inputs_that_differ_by_nature_are_no_corrections():
    def coin_tosses(seed):
        random = np.random.default_rng(seed)
        frame = pd.DataFrame({"coin": random.choice(["fair", "bent"], 300)})
        return frame, random.random(300) < np.where(frame["coin"] == "fair", 0.5, 0.9)

    model = Classifier(random_features=16).fit(*coin_tosses(0)).partial_fit(*coin_tosses(1))
    assert model.learner_.network.head.rows == 600


def test_classes_are_renamed_and_joined(run):
    camels_train.rename(run, "digit 3", "round")
    assert camels_train.rename(run, "digit 8", "round")["is_joined"]
    x, y = rows(0, 500)
    y = np.where(np.isin(y, ["digit 3", "digit 8"]), "round", y)
    assert_like_a_refit(answers(run), x, y)
    assert camels_train.learn(run, (x[:100], y[:100]))["known_rows"] == 100


def test_rows_under_a_former_name_go_to_todays_class(run):
    camels_train.rename(run, "digit 3", "three")
    camels_train.rename(run, "three", "digit 8")
    notes, (x, y) = [], rows(0, 800)
    stage = camels_train.learn(run, (x, y), on_note=notes.append)
    assert (stage["rows"], stage["corrected_rows"], stage["new_classes"]) == (300, 0, [])
    assert "'digit 3' is read as 'digit 8'" in " ".join(notes)
    assert_like_a_refit(answers(run), x, np.where(y == "digit 3", "digit 8", y))


def test_a_retired_class_is_never_answered_again(run):
    before, notes = answers(run), []
    assert camels_train.forget(run, class_name="digit 4")["rows"] == sum(LABELS[:500] == "digit 4")
    assert np.mean((answers(run) == before)[before != "digit 4"]) > 0.99
    camels_train.learn(run, rows(500, 900), on_note=notes.append)
    assert "of retired classes (digit 4)" in " ".join(notes)
    assert "digit 4" not in answers(run)

    is_four = LABELS[:900] == "digit 4"
    camels_train.forget(run, EMBEDDINGS[:900][is_four])
    assert_like_a_refit(answers(run), EMBEDDINGS[:900][~is_four], LABELS[:900][~is_four])


@pytest.mark.parametrize(
    "change",
    [
        camels_train.undo,
        lambda run: camels_train.forget(run, rows(0, 300)),
        lambda run: camels_train.forget(run, class_name="digit 1"),
        lambda run: camels_train.rename(run, "digit 1", "digit 2"),
    ],
    ids=["undo", "forget", "retire", "rename"],
)
def test_a_kill_leaves_a_change_whole_or_not_begun(run, tmp_path, change):
    camels_train.learn(run, rows(500, 600))
    before = list(answers(run))
    states = states_during(lambda: change(run), run, tmp_path / "states")
    after = list(answers(run))
    assert before != after
    assert len(states) > 4
    for state in states:
        if list(answers(state)) == before:
            change(state)
        assert list(answers(state)) == after
        camels_train.drop_undo(state)
        assert not list(state.rglob("*partial"))


def test_the_estimator_undoes_its_latest_change_and_pickles_without_it():
    model = Classifier(**SMALL).fit(*rows(0, 500))
    before, size = model.predict_proba(QUERIES), len(pickle.dumps(model))
    for change in [
        lambda: model.partial_fit(EMBEDDINGS[500:501], ["new"]),
        lambda: model.partial_fit(*rows(400, 900)),
        lambda: model.retire("digit 0"),
        lambda: model.rename("digit 0", "digit 1"),
        lambda: model.merge(Classifier(**SMALL).fit(*rows(500, 700))),
    ]:
        change()
        assert len(pickle.dumps(model)) < 1.2 * size
        np.testing.assert_array_equal(model.undo().predict_proba(QUERIES), before)
        with pytest.raises(ValueError, match="Nothing can be undone"):
            model.undo()


def test_an_estimators_changes_are_saved_with_their_history(run):
    model = Classifier.load(run).partial_fit(*rows(500, 700)).rename("digit 0", "nought")
    model.forget(EMBEDDINGS[:50]).save(run)
    assert changes(run) == ["learn", "learn", "rename", "forget"]
    assert list(answers(run)) == list(model.predict(QUERIES))
    assert [path.name for path in run.rglob("stage-*")] == ["stage-4.pt"]


def test_undoing_what_an_estimator_saved_says_all_that_it_took_back(run):
    model = Classifier.load(run).retire("digit 0").partial_fit(*rows(500, 600))
    model.save(run)
    assert "the retiring of a class, and the learning of" in repr(camels_train.undo(run))

    model = Classifier.load(run).partial_fit(*rows(500, 600)).partial_fit(*rows(600, 610))
    model.save(run)
    model.undo().save(run)
    assert camels_train.history(run)[-2]["removed"] == "outdated"  # as 100 of its rows stay


def random_changes(run, x, seed):
    """Changes the run, and gives the labels that it should then have, by row."""
    random, unused = np.random.default_rng(seed), list(range(1200))
    random.shuffle(unused)
    names = {name: name for name in LABELS}  # each digit's label of today

    def fresh(count):
        taken = [unused.pop() for _ in range(count)]
        return {row: names[LABELS[row if random.random() > 0.03 else 0]] for row in taken}

    def data(labels):
        return x[list(labels)], list(labels.values())

    def some(labels):
        return random.choice(list(labels), random.choice([1, 10, 60]), replace=False).tolist()

    now, before = fresh(400), None
    camels_train.fit(run, data(now), **SMALL)
    for step in range(8):
        change = random.choice(["learn", "correct", "forget", "rename", "merge", "undo"])
        if change == "learn":
            camels_train.learn(run, data(new := fresh(random.choice([1, 20, 90]))))
            now, before = now | new, (now, names)
        elif change == "correct":
            new = dict.fromkeys(some(now), f"other {step}")
            assert camels_train.learn(run, data(new))["corrected_rows"] == len(new)
            now, before = now | new, (now, names)
        elif change == "forget":
            gone = some(now)
            stage = camels_train.forget(run, x[gone + unused[:3]])
            assert (stage["rows"], stage["never_learned"]) == (len(gone), 3)
            now, before = {row: y for row, y in now.items() if row not in gone}, None
        elif change == "rename":
            old, new = random.choice([*sorted(set(now.values()))], 2, replace=False)
            new = random.choice([new, f"class {step}"])
            camels_train.rename(run, old, new)
            before = now, names
            now, names = ({key: new if y == old else y for key, y in d.items()} for d in before)
        elif change == "merge":
            other = run.with_name("other")
            camels_train.fit(other, data(new := fresh(90)), **SMALL)
            camels_train.merge(run, [run, other], overwrite=True)
            shutil.rmtree(other)
            now, before = now | new, None
        elif before is not None:
            camels_train.undo(run)
            (now, names), before = before, None
    return data(now)


@pytest.mark.parametrize("seed", range(8))
def test_random_changes_equal_a_refit(tmp_path, seed):
    x, y = random_changes(tmp_path / "run", EMBEDDINGS, seed)
    assert_like_a_refit(answers(tmp_path / "run"), x, y)


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_of_a_table_score_within_a_point_of_a_refit(tmp_path, seed):
    table = X + np.random.default_rng(0).normal(size=X.shape)  # no column is nearly constant
    x, y = random_changes(tmp_path / "run", table, seed)
    # Renamings have moved the labels, so each digit's commonest one is taken as right.
    digit_of = {row.tobytes(): label for row, label in zip(table, LABELS, strict=True)}
    usual = pd.Series(y).groupby([digit_of[row.tobytes()] for row in x]).agg(lambda s: s.mode()[0])
    right = usual[LABELS[1200:]].to_numpy()
    refit = Classifier(**SMALL).fit(x, y).score(table[1200:], right)
    assert np.mean(answers(tmp_path / "run", table[1200:]) == right) >= refit - 0.01
