"""--overwrite replaces a set of seeds as a whole."""

import contextlib
import itertools
import shutil

import pytest

import camels_train
from camels_train.experiments.runs import replacing
from camels_train.experiments.runs.folder import RunFolder
from support.own_tasks import encoder, train
from support.stored_runs import Crash, contents, crashing_at_change


@pytest.fixture
def out(tmp_path):
    train(out=tmp_path / "out", seeds=3, epochs=1)
    return tmp_path / "out"


@pytest.mark.parametrize("stop_after", [0, 1, 2])
def test_the_old_seeds_stay_until_all_new_ones_are_finished(out, stop_after):
    def stop(note):
        if note.startswith(f"Seed {stop_after}"):
            raise KeyboardInterrupt

    before, old = contents(out), camels_train.table(out)
    with pytest.raises(KeyboardInterrupt):
        train(
            out=out, seeds=3, epochs=1, overwrite=True, momentum=0.5, optimizer="sgd", on_note=stop
        )
    assert before.items() < contents(out).items()
    assert camels_train.table(out) == old
    resumed = train(out=out, seeds=3, epochs=1, resume=True)
    whole = train(seeds=3, epochs=1, momentum=0.5, optimizer="sgd")
    assert [run["losses"] for run in resumed] == [run["losses"] for run in whole]
    assert [run.folder for run in resumed] == sorted(out.glob("seed-*"))
    assert camels_train.table(out) == camels_train.table(whole) != old
    assert contents(out).keys() == before.keys()


@pytest.mark.parametrize("is_of_an_earlier_release", [False, True])
def test_a_crash_at_any_point_of_the_move_leaves_the_new_seeds(
    out, tmp_path, monkeypatch, is_of_an_earlier_release
):
    with monkeypatch.context() as patch:
        patch.setattr(replacing, "move_in", lambda _: None)
        runs = train(out=out, seeds=4, epochs=2, overwrite=True)
    if is_of_an_earlier_release:
        (out / "camels-overwrite.partial" / "seeds.json").unlink()
        (out / "camels-overwrite.partial").rename(out / "camels-overwrite.finished")
    new = camels_train.table(runs)
    for number in itertools.count(0, 3):
        copy = shutil.copytree(out, tmp_path / str(number))
        with contextlib.suppress(Crash), crashing_at_change(number):
            replacing.move_in(RunFolder(copy))
            break
        assert camels_train.table(copy) == new
        assert camels_train.table(copy / "seed-2") == camels_train.table(runs[2])
        assert camels_train.table(train(out=copy, seeds=4, resume=True)) == new
        assert sorted(path.name for path in copy.glob("*/")) == [f"seed-{n}" for n in range(4)]
    assert number > 30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seeds": 2}, "seed-2 would be left over"),
        ({"seeds": 3, "optimizer": "sgd", "lr": 1e38, "weight_decay": 1}, "diverged"),
        ({}, "Give --seeds again"),
    ],
)
def test_an_overwrite_that_cannot_replace_them_all_changes_nothing(out, settings, message):
    before = contents(out)
    with pytest.raises(ValueError, match=message):
        train(out=out, overwrite=True, **settings)
    assert contents(out) == before


def test_a_model_comes_from_one_seed(out):
    with pytest.raises(ValueError, match="holds several seeds"):
        camels_train.load(out, model=encoder)
