"""Nothing in a folder is lost: neither the run that --overwrite replaces, nor the user's files."""

import contextlib
import errno
import itertools
import os
import shutil

import pytest
import torch

import camels_train
from camels_train.experiments.runs import replacing
from camels_train.experiments.runs.folder import RunFolder
from camels_train.report.measures import load_run
from support.own_tasks import clusters, encoder, train
from support.small_runs import assert_same_course
from support.stored_runs import Crash, contents, crashing_at_change, interrupted_at_step

pytestmark = pytest.mark.filterwarnings("ignore:.*is unfinished")


@pytest.fixture
def run(tmp_path):
    """With a second stage, and a file of the user's."""
    train(out=tmp_path / "run", epochs=1)
    camels_train.learn(tmp_path / "run", [clusters([6, 7])], model=encoder, epochs=1)
    (tmp_path / "run" / "notes.txt").write_text("mine")
    return tmp_path / "run"


def head(run):
    return camels_train.load(run, model=encoder).network.head.weight.tolist()


def test_an_overwrite_that_diverges_changes_nothing(run):
    before = contents(run)
    with pytest.raises(ValueError, match="diverged"):
        train(out=run, overwrite=True, optimizer="sgd", lr=1e38, weight_decay=1)
    assert contents(run) == before


def test_an_interrupted_overwrite_leaves_the_old_run_and_resumes(run):
    before, old = contents(run), head(run)
    with interrupted_at_step(10):
        train(out=run, overwrite=True, seed=1)
    assert before.items() < contents(run).items()
    assert head(run) == old
    assert_same_course(train(out=run, resume=True), train(seed=1))
    assert sorted(contents(run)) == [
        *("checkpoint.pt", "embeddings.pt", "metrics.jsonl", "notes.txt", "results.json")
    ]


def committed_but_not_moved(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replacing, "move_in", lambda _: None)
        return train(out=run, overwrite=True, seed=1, epochs=1)


def copies_after_each_crash(run):
    for number in itertools.count():
        copy = shutil.copytree(run, run.with_name(str(number)))
        with contextlib.suppress(Crash), crashing_at_change(number):
            replacing.move_in(RunFolder(copy))
            break
        yield copy
    assert number > 10


@pytest.mark.parametrize("is_of_an_earlier_release", [False, True])
def test_a_crash_at_any_point_of_the_move_leaves_the_new_run(run, is_of_an_earlier_release):
    new = committed_but_not_moved(run)
    if is_of_an_earlier_release:
        (run / "camels-overwrite.partial").rename(run / "camels-overwrite.finished")
        (run / "results.json").unlink()
    for copy in copies_after_each_crash(run):
        assert head(copy) == new.model.network.head.weight.tolist()
        assert camels_train.table(copy) == camels_train.table(new)
        assert load_run(copy, "run").tasks == 3
        assert_same_course(train(out=copy, resume=True, epochs=1), new)
        assert RunFolder(copy).read_results()["config"]["seed"] == 1
        assert sorted(contents(copy)) == [
            *("checkpoint.pt", "embeddings.pt", "metrics.jsonl", "notes.txt", "results.json")
        ]


def test_deleting_the_replacement_as_the_docs_allow_leaves_one_whole_run(run):
    old, new = head(run), committed_but_not_moved(run).model.network.head.weight.tolist()
    for copy in copies_after_each_crash(run):
        is_deleted = (replacement := copy / "camels-overwrite.partial").exists()
        shutil.rmtree(replacement, ignore_errors=True)
        assert head(copy) == (old if is_deleted else new)


def test_only_the_new_runs_tensorboard_events_stay(run):
    committed_but_not_moved(run)
    for folder, name in [(run, "old"), (run / "camels-overwrite.partial", "new")]:
        (folder / "tensorboard").mkdir()
        (folder / "tensorboard" / f"events.out.tfevents.{name}").touch()
    for copy in copies_after_each_crash(run):
        replacing.move_in(RunFolder(copy))
        assert [file.suffix for file in (copy / "tensorboard").iterdir()] == [".new"]


def test_a_failure_in_the_move_says_where_the_run_is(run, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", fail)
        with pytest.raises(ValueError, match=r"No space left.*from .*finished\. Do not delete"):
            train(out=run, overwrite=True, seed=1)
    assert_same_course(train(out=run, resume=True), train(seed=1))


def test_a_stage_is_not_replaced_by_a_run_of_its_own(run):
    before = contents(run)
    with pytest.raises(ValueError, match="is a stage of a run"):
        train(out=run / "stage-2", overwrite=True)
    assert contents(run) == before


@pytest.mark.parametrize("how", [{}, {"overwrite": True}, {"resume": True}, {"seeds": 2}])
@pytest.mark.parametrize(
    "name", ["results.json", "checkpoint.pt", "metrics.jsonl", "embeddings.pt"]
)
def test_a_users_file_with_one_of_our_names_is_never_replaced(tmp_path, name, how):
    file = tmp_path / ("seed-1" if "seeds" in how else "") / name
    file.parent.mkdir(exist_ok=True)
    if name.endswith(".pt"):
        torch.save({"weights": torch.ones(3)}, file)
    else:
        file.write_text('{"accuracy": 0.9}\n')
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{name} was not written by camels"):
        train(out=tmp_path, **how)
    assert contents(tmp_path) == before


def test_a_folder_with_other_files_takes_a_run(tmp_path):
    (tmp_path / "stage-2").mkdir()
    for name in ("data.csv", "stage-2/plan.txt", "checkpoint.pt.partial"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    train(out=tmp_path, epochs=1)
    train(out=tmp_path, epochs=1, overwrite=True)
    assert before.items() < contents(tmp_path).items()


def test_the_lock_is_always_the_same_file(tmp_path):
    """Were it removed on release, one who had opened it and a newcomer could both hold a lock."""
    folder = RunFolder(tmp_path)
    with folder.claimed():
        waiting = (tmp_path / ".camels.lock").open()
    with waiting:
        train(out=tmp_path, epochs=1)
        train(out=tmp_path, epochs=1, overwrite=True)
        assert os.path.samestat(os.fstat(waiting.fileno()), (tmp_path / ".camels.lock").stat())
