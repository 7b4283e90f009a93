"""The runs of `camels train` that 6cff754 stored open whole, and go on as they would have."""

import json
from pathlib import Path

import pytest

import camels_train
from support import released_trains as trains
from support.released_checks import assert_matches, assert_same_results
from support.releases import command, predictions, results

pytestmark = pytest.mark.filterwarnings("ignore:.*is unfinished")


@pytest.fixture
def release(unpack):
    return unpack("6cff754", "stored")


@pytest.mark.parametrize("run", trains.RUNS)
def test_a_run_predicts_the_same(expected, run):
    assert_matches(predictions(run), expected["predictions"][run])


@pytest.mark.parametrize("run", [f"half/{name}" for name in trains.HALF_FINISHED])
def test_a_half_finished_run_resumes(expected, run):
    assert_same_results(trains.resume(run), expected["resumed"][run])


@pytest.mark.parametrize("run", trains.OVERWRITTEN)
def test_a_stopped_overwrite_is_completed(expected, run):
    assert_same_results(trains.resume(run), expected["resumed"][run])
    assert_matches(predictions(run), expected["replaced"][run])
    assert len(camels_train.evaluate(run, "first.npz")["scores"]) == 1  # the old stages are gone
    assert not list(Path(run).glob("camels-overwrite.*"))


@pytest.mark.parametrize("name", trains.FINISHED)
def test_a_finished_run_learns_on(expected, name):
    assert_same_results(trains.learn_on(f"finished/{name}"), expected["learned"][name])


def test_a_half_finished_stage_resumes(expected):
    command("learn staged --resume")
    assert_same_results(results("staged/stage-3"), expected["stage"])


def test_a_stored_evaluation_is_reported_and_comes_out_the_same_again(expected):
    stored = json.loads(Path("staged/evaluation.json").read_text())
    command("report staged")
    page = Path("staged/report/report.html").read_text(encoding="utf-8")
    assert all(f"{100 * score:.1f}" in page for score in stored["scores"])
    assert_matches(camels_train.evaluate("staged", "first.npz"), expected["evaluation"])
