"""A broken chain of stages is an error, and never another model."""

import shutil
import warnings

import pytest

import camels_train
from camels_train.report.measures import load_run
from support.own_tasks import clusters, encoder, train
from support.stored_runs import contents, interrupted_at_step


def learn(run, classes, **settings):
    return camels_train.learn(run, [clusters(classes)], model=encoder, **{"epochs": 1} | settings)


def staged(folder, **settings):
    train(out=folder, epochs=1, **settings)
    learn(folder, [6, 7])
    learn(folder, [8, 9])
    return folder


@pytest.fixture
def run(tmp_path):
    return staged(tmp_path / "run")


def assert_refused(run, message):
    before = contents(run)
    with pytest.raises(ValueError, match=message):
        camels_train.load(run, model=encoder)
    with pytest.raises(ValueError, match=message):
        learn(run, [10, 11])
    assert contents(run) == before


def test_a_missing_stage(run):
    shutil.rmtree(run / "stage-2")
    assert_refused(run, r"stage-3 follows a stage that is gone.*stage-2")


def test_a_stage_that_was_renamed_to_fill_the_gap(run):
    shutil.rmtree(run / "stage-2")
    (run / "stage-3").rename(run / "stage-2")
    assert_refused(run, "stage-2 was not learned from")


def test_a_stage_from_a_run_that_differs_only_in_its_rate(run, tmp_path):
    other = staged(tmp_path / "other", lr=0.02)
    shutil.copytree(other / "stage-3", run / "stage-3", dirs_exist_ok=True)
    assert_refused(run, "stage-3 was not learned from")


def test_a_stage_from_a_run_whose_first_task_went_the_same_way(tmp_path):
    for method in ("er", "camels"):
        train([clusters([0, 1])], out=tmp_path / method, method=method, epochs=1)
    learn(tmp_path / "er", [2, 3])
    shutil.move(tmp_path / "er" / "stage-2", tmp_path / "camels")
    assert_refused(tmp_path / "camels", "stage-2 was not learned from")


@pytest.mark.parametrize(
    "read",
    [
        camels_train.table,
        lambda stage: camels_train.load(stage, model=encoder).classes,
        lambda stage: load_run(stage, "stage").results,
    ],
    ids=["table", "load", "report"],
)
def test_a_stray_stage_that_is_named_directly_opens_with_a_warning(run, tmp_path, read):
    other = staged(tmp_path / "other", lr=0.02)
    shutil.copytree(other / "stage-3", run / "stage-3", dirs_exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        expected = read(other / "stage-3")
        read(run / "stage-2")  # what follows a stage does not concern it
    with pytest.warns(UserWarning, match="stage-3 was not learned from"):
        assert read(run / "stage-3") == expected
    for file in other.glob("*.*"):
        file.unlink()
    with pytest.warns(UserWarning, match="stage-2 follows a stage that is gone"):
        assert read(other / "stage-3") == expected


@pytest.mark.filterwarnings("error")
def test_a_run_may_have_a_stages_name(tmp_path):
    results = train(out=tmp_path / "stage-2", epochs=1)
    assert camels_train.table(tmp_path) == camels_train.table(results)


def test_a_table_has_the_runs_below_a_run_but_not_its_stages(run):
    inner = train(out=run / "rivals" / "er", method="er", epochs=1)
    (run / "rivals" / "results.json").write_text('{"by": "the user"}')
    assert camels_train.table(run) == camels_train.table([load_run(run, "run").results, inner])


def test_the_model_may_come_under_another_name_but_must_fit(run):
    with pytest.raises(ValueError, match=r"does not fit this model.*Missing key"):
        camels_train.learn(run, [clusters([10, 11])], model=encoder()[0], epochs=1)
    stage = camels_train.learn(run, [clusters([10, 11])], model=encoder(), epochs=1)
    assert len(stage.model.classes) == 12


def test_overwrite_is_named_where_no_stage_is_unfinished(run):
    with pytest.warns(UserWarning, match="--overwrite is not used"):
        learn(run, [10, 11], overwrite=True)


def test_a_checkpoint_from_another_stage(run):
    shutil.copy(run / "stage-2" / "checkpoint.pt", run / "stage-3")
    assert_refused(run, r"stage-3.checkpoint\.pt does not belong to")


def test_an_unfinished_stage_does_not_resume_from_another_parent(run, tmp_path):
    with interrupted_at_step(2):
        learn(run, [10, 11])
    other = staged(tmp_path / "other", lr=0.02)
    shutil.move(run / "stage-4", other)
    with pytest.raises(ValueError, match="stage-4 was not learned from"):
        learn(other, [10, 11], resume=True)
    with (
        pytest.warns(UserWarning, match="stage-4 is unfinished"),
        pytest.warns(UserWarning, match="stage-4 was not learned from"),
    ):
        camels_train.load(other / "stage-4", model=encoder)


def test_a_new_run_does_not_adopt_stages_that_were_left_behind(run):
    for file in run.glob("*.*"):
        file.unlink()
    with pytest.raises(ValueError, match="already holds a run"):
        train(out=run)
    train(out=run, epochs=1, overwrite=True)
    assert camels_train.load(run, model=encoder).classes == list("012345")


def test_a_run_may_move_and_its_last_stage_may_be_deleted(run, tmp_path):
    moved = run.rename(tmp_path / "moved")
    assert len(camels_train.load(moved, model=encoder).classes) == 10
    shutil.rmtree(moved / "stage-3")
    assert len(camels_train.load(moved, model=encoder).classes) == 8
