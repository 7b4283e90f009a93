"""What 16cd2cc stored opens whole, and goes on as it would have gone on under that release."""

import shutil
from pathlib import Path

import pytest
import torch

from camels_ext.margin import OldClassMargin
from camels_ext.replay import call_in_eval_mode
from camels_train.experiments.methods.camels import Camels
from support import releases
from support.released_checks import assert_close, assert_same_results
from support.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*is unfinished")


@pytest.fixture
def release(unpack):
    return unpack("16cd2cc", "stored")


def give_the_terms_a_separate_pass(monkeypatch):
    """In the first release they saw plain inputs in eval mode. Now they see the training pass."""
    with_terms = Camels.with_terms

    def in_a_separate_pass(method, loss, z, _, replay):
        plain = call_in_eval_mode(method.model.encoder, lambda: method.model.embed(replay.x))
        return with_terms(method, loss, z, plain, replay)

    monkeypatch.setattr(Camels, "with_terms", in_a_separate_pass)


def test_every_run_predicts_the_same(expected):
    for run, before in expected["predictions"].items():
        today = releases.predictions(run)
        assert today.pop("labels") == before.pop("labels")
        assert_close(today, before)


@pytest.mark.parametrize("name", releases.HALF_FINISHED)
def test_a_half_finished_run_resumes(release, expected, name, monkeypatch):
    if (release.name, name) == ("16cd2cc", "task-ids"):  # the one run with augmentation
        give_the_terms_a_separate_pass(monkeypatch)
    releases.command(f"train --out half/{name} --resume")
    assert_same_results(releases.results(f"half/{name}"), expected["resumed"][name])


@pytest.mark.parametrize("name", releases.FINISHED)
def test_a_finished_run_learns_on(expected, name, monkeypatch):
    # In the first release, a class that returned lost all of its margin at once.
    count = OldClassMargin.count
    monkeypatch.setattr(OldClassMargin, "count", lambda own, y, n: count(own, y.repeat(10**4), n))
    assert_same_results(releases.learn_on(name), expected["learned"][name])
    assert releases.predictions(f"finished/{name}") != expected["predictions"][f"finished/{name}"]


def test_a_run_on_a_table_resumes_with_its_own_preprocessing(release):
    """It was fitted on the held-out rows too, which a new run's is not."""
    before = releases.results("finished/table")
    Path("finished/table/results.json").unlink()
    releases.command("train --out finished/table --resume")
    assert_same_results(releases.results("finished/table"), before)


def test_a_half_finished_stage_resumes_and_the_run_is_reported(expected):
    releases.command("learn staged --resume")
    assert_same_results(releases.results("staged/stage-3"), expected["stage"])
    releases.command("report staged")
    accuracy = releases.results("staged")["average_accuracy"]
    assert f"{100 * accuracy:.2f}" in Path("staged/report/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", releases.REHEARSALS)
def test_a_rehearsal_goes_on(expected, name, released_camels_plus):
    losses = releases.rehearse_on(name, balance="task-class")  # the first release's only balance
    assert_close(losses, expected["rehearsed"][name][: len(losses)])


@pytest.mark.parametrize("name", releases.REHEARSALS)
def test_a_rehearsal_opens_whole_and_takes_further_tasks(release, name):
    method, state = name.rpartition("-")[0], torch.load(f"{name}.pt", weights_only=True)
    opened = releases.rehearse(method, [], state)[1]["rehearsal"]
    assert_same(opened["memory"]["stored"], state["rehearsal"]["memory"]["stored"])
    later = releases.rehearse(method, range(6, 12), state)[1]["rehearsal"]
    assert later["tasks_done"] == 3
    assert later["memory"]["stored"]["y"].unique().tolist() == list(range(6))


def test_a_stage_of_the_release_is_refused_in_another_run(release):
    shutil.copytree("staged/stage-2", "finished/derpp/stage-2")
    with pytest.raises(ValueError, match="stage-2 was not learned from"):
        releases.predictions("finished/derpp")
