"""Evaluating, listing and reporting a run that has been changed in every way."""

import csv
import html
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import camels_train
from support.fitted_runs import NAMES, SMALL, TEST, X, Y, digits, trips

LABELLED = digits([0, 1, 2, 3, 4, 5, 6, 9], TEST)
TRUTH = LABELLED["label"].to_numpy()
NIL = "<i>nil\x1b[2J"
FEW = {"random_features": 16}  # so that it makes mistakes


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    run = tmp_path_factory.mktemp("changed")
    camels_train.fit(run, digits(range(4)), **FEW)
    camels_train.learn(run, digits([4, 5]))
    camels_train.learn(run, digits([6]))  # stage 3, which 5 erases
    camels_train.rename(run, "zero", NIL)
    camels_train.forget(run, digits([6])[:10])
    camels_train.learn(run, digits([9]))  # stage 6, which 7 undoes
    camels_train.undo(run)
    camels_train.rename(run, "five", "<b>three")
    camels_train.forget(run, class_name="one")
    return run


@pytest.fixture
def run(stored, command):
    LABELLED.to_csv("test.csv", index=False)
    return shutil.copytree(stored, command.folder / "run")


def today(names):
    return pd.Series(names).replace({"zero": NIL, "five": "<b>three"}).to_numpy()


def page_of(command, run):
    command(f"report {run}")
    return Path(run, "report", "report.html").read_text()


@pytest.mark.parametrize("labels", [TRUTH, today(TRUTH)], ids=["old names", "new names"])
def test_each_stage_with_a_model_is_scored_under_todays_names(run, labels):
    found, truth = camels_train.evaluate(run, LABELLED.assign(label=labels)), today(TRUTH)
    assert found["stages"] == [1, 2, 5, 7, 8, 9]
    assert [found["scores"][stage - 1] for stage in (3, 4, 6)] == [None] * 3
    groups = {1: [NIL, "=two()", "<b>three"], 2: ["four"], 3: ["6"]}
    courses = {first: [] for first in groups}
    for stage in found["stages"]:
        model = camels_train.load(run, stage=stage)
        is_right, known = today(model.predict(LABELLED).labels) == truth, set(today(model.classes))
        expected = is_right[np.isin(truth, list(known))].mean()
        assert found["scores"][stage - 1] == pytest.approx(expected)
        for each in found["classes"]:
            expected = is_right[truth == each["name"]].mean() if each["name"] in known else None
            assert each["scores"][stage - 1] == expected
        for first, names in groups.items():
            if known.issuperset(names):
                courses[first].append(is_right[np.isin(truth, names)].mean())
    learned_in = {name: first for first, names in groups.items() for name in names} | {"one": 1}
    assert {each["name"]: each["learned_in"] for each in found["classes"]} == learned_in
    drops = [max(course[:-1]) - course[-1] for course in courses.values()]
    assert found["forgetting"] == pytest.approx(np.mean(drops))
    assert found["dropped"] == {"one": (truth == "one").sum()}
    assert found["never_seen"] == {"9": (truth == "9").sum()}


def test_the_command_leaves_out_removed_stages_and_retired_rows(run, command):
    shown = command("evaluate run test.csv --out scores.csv").stdout
    with Path("scores.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header[2:] == [f"stage {number}" for number in (1, 2, 5, 7, 8, 9)]
    assert [row[0] for row in rows[-2:]] == ["one", "9"]
    assert [bool(cell) for cell in rows[-2][2:]] == [True] * 5 + [False]
    is_right = camels_train.load(run).predict(LABELLED).labels == today(TRUTH)
    assert f"the last stage scores {is_right[TRUTH != 'one'].mean():.2%}" in shown
    assert f"no longer answers: one ({(TRUTH == 'one').sum()})" in shown
    assert "for lack of a model: 3 stages" in shown


def test_the_last_stages_are_scored_alone(run, command):
    whole, found = (camels_train.evaluate(run, LABELLED, last=last) for last in (99, 3))
    assert found["scores"] == [None] * 6 + whole["scores"][6:]
    assert [group["learned_in"] for group in found["groups"]] == [1, 2, 3]
    shown = command("evaluate run test.csv --last 3").stdout
    assert "of the forgetting too: 3 earlier stages" in shown
    assert "for lack of a model: 3 stages" in shown
    assert "at least 1" in command.error("evaluate run test.csv --last 0")


@pytest.mark.parametrize(("stage", "why", "others"), [(4, "forgotten", "2 or 5"), (6, "undone", 5)])
def test_a_removed_stage_says_why_and_names_the_nearest(run, command, stage, why, others):
    for line in ("predict run test.csv", "export run"):
        message = command.error(f"{line} --stage {stage}")
        assert why in message
        assert f"Choose stage {others}" in message


def test_predict_scores_an_earlier_stage_on_todays_names(run, command):
    LABELLED.assign(label=today(TRUTH)).to_csv("test.csv", index=False)
    labels = camels_train.load(run, stage=2).predict(LABELLED).labels
    assert "zero" in labels
    expected = (today(labels) == today(TRUTH)).mean()
    assert f"{expected:.2%}" in command("predict run test.csv --stage 2").stderr


def test_names_that_are_swapped_or_used_again_mean_todays_classes(tmp_path):
    camels_train.fit(tmp_path, digits([0, 1]), **SMALL)
    for old, new in [("zero", "spare"), ("one", "zero"), ("spare", "one"), ("one", "nil")]:
        camels_train.rename(tmp_path, old, new)
    camels_train.learn(tmp_path, digits([4]))
    camels_train.rename(tmp_path, "four", "one")
    test = digits([0, 1, 4], TEST).replace({"zero": "nil", "one": "zero", "four": "one"})
    found = camels_train.evaluate(tmp_path, test)
    assert min(found["scores"]) > 0.9
    assert len(set(found["scores"][:5])) == 1
    learned_in = {each["name"]: each["learned_in"] for each in found["classes"]}
    assert learned_in == {"nil": 1, "zero": 1, "one": 6}


def test_a_class_that_corrections_have_emptied_counts_for_earlier_stages(tmp_path, command):
    rows = digits([0, 1, 4]).rename_axis("id").reset_index()
    camels_train.fit(tmp_path, rows, id_column="id", **SMALL)
    camels_train.learn(tmp_path, rows[rows["label"] == "four"].assign(label="one"))
    found = camels_train.evaluate(tmp_path, digits([0, 1, 4], TEST))
    assert list(found["dropped"]) == ["four"]
    assert found["classes"][-1]["scores"] == [pytest.approx(1, abs=0.1), None]
    line = f"corrected {(rows['label'] == 'four').sum()} labels from"
    assert line in command(f"history {tmp_path}").stdout


def test_a_merged_run_is_scored_listed_and_reported(command):
    camels_train.fit("<b>a", digits([0, 1, 2]), **SMALL)
    camels_train.forget("<b>a", class_name="one")
    camels_train.fit("b", digits([3, 4]), **SMALL)
    camels_train.merge("run", ["<b>a", "b"])
    camels_train.learn("run", digits([5]))
    found = camels_train.evaluate("run", LABELLED)
    assert [group["learned_in"] for group in found["groups"]] == [1, 2]
    assert min(found["scores"]) > 0.85
    assert (list(found["dropped"]), list(found["never_seen"])) == (["one"], ["6", "9"])
    assert "merged <b>a (" in command("history run").stdout
    page = page_of(command, "run")
    assert "merged &lt;b&gt;a (" in page
    assert "<b>a" not in page


def test_a_number_is_scored_past_an_undone_stage(tmp_path):
    camels_train.fit(tmp_path, trips(200), label_column="fare", **SMALL)
    camels_train.learn(tmp_path, trips(200, seed=1).assign(fare=lambda rows: rows["fare"] + 20))
    camels_train.undo(tmp_path)
    found = camels_train.evaluate(tmp_path, trips(100, seed=2))
    first, undone, last = found["scores"]
    assert (undone, last) == (None, pytest.approx(first))
    assert found["forgetting"] == pytest.approx(0, abs=1e-5)


def test_stages_before_and_after_an_adapted_encoder_was_dropped_are_scored(tmp_path):
    def encoder():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU())

    x = X.astype(np.float32) / 16
    model = camels_train.Classifier(encoder(), adapt=True, epochs=1, **SMALL).fit(x[:300], Y[:300])
    model.save(tmp_path)
    camels_train.learn(tmp_path, (x[300:400], Y[300:400]), model=encoder())
    camels_train.forget(tmp_path, x[300:310], frozen=True, model=encoder())
    found = camels_train.evaluate(tmp_path, (x[TEST], Y[TEST]), model=encoder())
    for stage in (1, 3):
        labels = camels_train.load(tmp_path, model=encoder(), stage=stage).predict(x[TEST]).labels
        assert found["scores"][stage - 1] == pytest.approx(np.mean(labels == Y[TEST].astype(str)))


def test_the_history_has_each_change_and_what_became_of_its_model(run, command):
    entries = camels_train.history(run)
    changes = "learn learn learn rename forget learn undo rename retire"
    assert " ".join(each["change"] for each in entries) == changes
    assert [each["stage"] for each in entries if each["can_be_undone"]] == [9]
    assert json.loads(json.dumps(entries)) == entries
    _, *lines, _, last = command("history run").stdout.splitlines()
    models = "kept kept erased erased kept undone kept kept kept"
    assert " ".join(line.split()[3] for line in lines) == models
    assert lines[1].endswith("new: five, four")
    assert lines[3].endswith(r"renamed the class 'zero' to '<i>nil\x1b[2J'")
    assert last == "`camels undo` can take back stage 9."
    assert "never answered again" in command("history run --stage 9").stdout
    assert "stages 1 to 9" in command.error("history run --stage 0")
    assert "holds no run of `camels fit`" in command.error("history .")
    camels_train.drop_undo(run)
    assert "Nothing can be undone" in command("history run").stdout


def test_the_history_says_which_changes_undo_reaches(tmp_path):
    def reached():
        return [each["stage"] for each in camels_train.history(tmp_path) if each["can_be_undone"]]

    camels_train.fit(tmp_path, digits([0, 1]), undo_depth=2, **FEW)
    assert reached() == []
    for digit in (2, 3, 4):
        camels_train.learn(tmp_path, digits([digit]))
    assert reached() == [3, 4]
    camels_train.undo(tmp_path)
    assert reached() == [3]
    camels_train.rename(tmp_path, "one", "two")
    assert reached() == [3, 6]


def test_the_report_has_each_change_as_text(run, command):
    camels_train.evaluate(run, LABELLED)
    page = page_of(command, run)
    for entry in camels_train.history(run):
        assert all(sentence in html.unescape(page) for sentence in entry["summary"])
    assert "&lt;i&gt;nil" in page
    assert "<i>nil" not in page
    assert "<b>three" not in page


def test_many_stages_are_all_scored_and_a_few_are_shown(command):
    camels_train.fit("run", digits(range(4)), **FEW)
    for number in range(22):
        camels_train.rename("run", f"name {number}" if number else NAMES[0], f"name {number + 1}")
    LABELLED.to_csv("test.csv", index=False)
    shown = command("evaluate run test.csv --out scores.csv").stdout
    header = next(line for line in shown.splitlines() if "rows  stage 1 " in line)
    assert header.split()[2::2] == ["1", "5", "8", "11", "15", "19", "22", "23"]
    assert pd.read_csv("scores.csv").shape[1] == 2 + 23
    page = page_of(command, "run")
    assert "8 of the 23 stages" in page
    assert page.count("<img") == 1
    assert all(f"<b>Stage {number}</b>" in page for number in range(1, 24))
    assert page.count("<details") == page.count("</details>")
