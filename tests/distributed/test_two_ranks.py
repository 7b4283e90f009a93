import os
import runpy
import signal
from pathlib import Path

import pytest
import torch

import camels_train
import plain_loop
from camels_train.experiments.runs.folder import RunFolder
from support.processes import finish, start, wait_until
from support.states import assert_same


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    finish(start(Path(__file__).with_name("ranks.py"), folder, ranks=2))
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrapped")
    finish(start(Path(__file__).with_name("wrapped.py"), folder, ranks=2))
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


def test_the_trainers_ranks_keep_one_model_and_memory_and_one_writes(found, folder):
    assert_same(found[0]["trainer"], found[1]["trainer"])
    for name in found[0]["trainer"]:
        assert RunFolder(folder / name).read_results()["processes"] == 2
        assert not (folder / name / name).exists()  # the folder that rank 1 was given


@pytest.mark.parametrize("name", ["camels", "margins", "agem", "joint"])
def test_two_ranks_match_one_process(found, folder, tmp_path, name):
    together = RunFolder(folder / name).read_results()
    settings = {k: v for k, v in together["config"].items() if k != "options"}
    alone = camels_train.train(out=tmp_path, **settings)
    assert together["average_accuracy"] == pytest.approx(alone["average_accuracy"], abs=0.005)
    weights = RunFolder(tmp_path).read_checkpoint()["model"]
    torch.testing.assert_close(found[0]["trainer"][name][0], weights, atol=2e-4, rtol=0)


def test_the_closed_form_head_sums_over_uneven_ranks(found):
    script = runpy.run_path(str(Path(__file__).with_name("ranks.py")))
    alone = script["closed_form"](0, [([0],), ([1, 2, 3],), ([],)])
    assert torch.equal(found[0]["head"], found[1]["head"])
    torch.testing.assert_close(found[0]["head"], alone, atol=1e-3, rtol=1e-3)


def test_the_helper_shares_one_memory_over_uneven_ranks(found):
    first, second = (each["loop"] for each in found)
    assert_same(first["weights"], second["weights"])
    assert_same(first["state"], second["state"])
    stored = first["state"]["memory"]["stored"]
    assert (2 * stored["task_ids"] + stored["y"]).bincount().tolist() == [4, 6, 4, 6, 4]
    assert first["replay loss"] != second["replay loss"]
    assert "failed on rank 1" in first["failure"]
    assert "y must have one row" in second["failure"]
    assert first["kept of the same five"] == 5


@pytest.mark.parametrize("call", ["observe", "loss"])
@pytest.mark.parametrize("wrapper", ["unused heads", "DDP", "FSDP"])
def test_a_wrapped_model_takes_the_steps_of_gradients_averaged_by_hand(wrapped, wrapper, call):
    (first, by_hand), (second, _) = (rank[wrapper, call] for rank in wrapped)
    assert_same(first, second)
    torch.testing.assert_close(first, by_hand)


def test_a_class_is_counted_once_whether_the_ranks_share_or_divide_the_data(wrapped):
    for margins in wrapped[0]["margins"]:
        torch.testing.assert_close(margins, torch.tensor([20 / 4, 20 / 4]).log())


def test_the_helper_on_two_ranks_is_as_accurate_as_on_one(found):
    assert found[0]["example"] == found[1]["example"]
    assert found[0]["example"] == pytest.approx(plain_loop.main(epochs=4), abs=0.05)


def test_the_group_is_freed_so_that_its_threads_cannot_abort_the_exit(found):
    assert [rank["group is freed"] for rank in found] == [True, True]


def children(process):
    tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
    return sorted(int(pid) for file in tasks for pid in file.read_text().split())


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the ranks through /proc")
def test_a_run_resumes_after_one_rank_is_killed(folder, tmp_path):
    def train(*flags):
        line = "-m camels_train train --tasks 2 --epochs 5 --augment crop-flip --out run"
        return start(*line.split(), *flags, ranks=2, cwd=tmp_path)

    killed, process = RunFolder(tmp_path / "run"), train()
    wait_until(killed.checkpoint_file.exists, process)
    os.kill(children(process)[-1], signal.SIGKILL)
    finish(process, succeeds=False)
    assert not killed.is_finished()
    assert finish(train("--resume")).count("Average accuracy") == 1
    undisturbed = RunFolder(folder / "undisturbed").read_results()
    assert killed.read_results() | {"seconds": 0} == undisturbed | {"seconds": 0}
