"""Every stage of a run, of either kind: its scores, its answers and its report."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest

import camels_train
from support.fitted_runs import NAMES, SMALL, TEST, digits, trips

LABELLED = digits([0, 1, 2, 3, 4, 5, 9], TEST)


@pytest.fixture(scope="module", params=["fit", "train"])
def stored(request, tmp_path_factory):
    run = tmp_path_factory.mktemp("stages")
    if request.param == "fit":
        camels_train.fit(run, digits(range(4)), **SMALL)
        camels_train.learn(run, digits([4, 5]))
    else:  # with so small a memory, it forgets
        camels_train.train(digits(range(4)), out=run, tasks=1, epochs=5, buffer=2, method="er")
        camels_train.learn(run, digits([4, 5]), epochs=15)
    return run


@pytest.fixture
def run(stored, command):
    LABELLED.to_csv("test.csv", index=False)
    return shutil.copytree(stored, command.folder / "run")


def test_each_stage_is_scored_as_it_predicts(run):
    found, truth = camels_train.evaluate(run, LABELLED), LABELLED["label"].to_numpy()
    on_the_first = []
    for stage, known in [(1, NAMES[:4]), (2, NAMES[:6])]:
        is_right = camels_train.load(run, stage=stage).predict(LABELLED).labels == truth
        assert found["scores"][stage - 1] == pytest.approx(is_right[np.isin(truth, known)].mean())
        for each in found["classes"]:
            expected = is_right[truth == each["name"]].mean() if each["name"] in known else None
            assert each["scores"][stage - 1] == expected
        on_the_first.append(is_right[np.isin(truth, NAMES[:4])].mean())
    assert found["groups"][0]["scores"] == pytest.approx(on_the_first)
    assert found["forgetting"] == pytest.approx(on_the_first[0] - on_the_first[1])
    assert (found["forgetting"] > 0.15) == (run / "results.json").exists()
    assert found["never_seen"] == {"9": (truth == "9").sum()}


def test_the_command_shows_classes_and_writes_them_as_text(run, command):
    shown = command("evaluate run test.csv").stdout
    assert all(name in shown for name in NAMES[:6])
    assert "never seen: 9 (58)" in shown
    command("evaluate run test.csv --out scores.csv")
    header, *rows = csv.reader(io.StringIO(Path("scores.csv").read_text()))
    assert header == ["class", "rows", "stage 1", "stage 2"]
    assert [row[0] for row in rows] == ["<b>three", "'=two()", "one", "zero", "five", "four", "9"]
    assert "exists" in command.error("evaluate run test.csv --out scores.csv")


def test_any_stage_gives_its_top_k(run, command):
    header, *rows = csv.reader(
        io.StringIO(command("predict run test.csv --stage 1 --top-k 9").stdout)
    )
    assert header[:5] == ["input", "label", "confidence", "label_2", "confidence_2"]
    assert header[9:] == ["known"] * (run / "fit.json").exists()
    chances = np.array([row[2:9:2] for row in rows], float)
    assert chances.shape == (len(LABELLED), 4)
    assert (np.diff(chances) <= 0).all()
    assert chances.sum(axis=1) == pytest.approx(1, abs=1e-3)
    model = camels_train.load(run)
    assert [best for best, _ in model.top_k(LABELLED, 2).labels] == model.predict(LABELLED).labels
    assert "stages 1 to 2" in command.error("predict run test.csv --stage 3")
    assert "at least 1" in command.error("predict run test.csv --top-k 0")


def test_the_report_shows_the_evaluation_or_that_there_is_none(run, command):
    page = run / "report" / "report.html"
    if (run / "fit.json").exists():  # the other kind takes seconds to draw
        command("report run")
        assert "This is not known yet" in page.read_text()
    found = camels_train.evaluate(run, LABELLED)
    command("report run")
    assert f"Forgetting: {100 * found['forgetting']:z.1f} points" in page.read_text()
    assert "&lt;b&gt;three" in page.read_text()
    assert "<b>three" not in page.read_text()


def test_a_replaced_runs_scores_are_not_shown(command):
    camels_train.fit("run", digits([0, 1]), **SMALL)
    camels_train.evaluate("run", LABELLED)
    camels_train.fit("run", digits([2, 3]), overwrite=True, **SMALL)
    command("report run")
    assert "This is not known yet" in Path("run/report/report.html").read_text()


def test_a_users_file_of_our_name_stays(run):
    (run / "evaluation.json").write_text("mine")
    with pytest.warns(UserWarning, match="not written by camels"):
        camels_train.evaluate(run, LABELLED)
    assert (run / "evaluation.json").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:.*not learned")
def test_a_number_is_scored_with_each_stages_own_categories(tmp_path):
    camels_train.fit(tmp_path, trips(200), label_column="fare", **SMALL)
    camels_train.learn(tmp_path, trips(200, ("Bern",), 1).assign(fare=lambda f: f["fare"] + 50))
    test = trips(100, ("Bern", "Rome"), 2)
    values = (camels_train.load(tmp_path, stage=n).predict(test).values.numpy() for n in (1, 2))
    errors = [np.abs(own - test["fare"]).mean() for own in values]
    found = camels_train.evaluate(tmp_path, test)
    assert found["scores"] == pytest.approx(errors, rel=1e-4)
    assert found["forgetting"] == pytest.approx(errors[1] - errors[0], rel=1e-4)
