import pytest
import torch

from camels_train.data import Samples
from camels_train.experiments.engine.shifts import ShiftDetector, score_boundaries
from camels_train.experiments.runs.folder import RunFolder

UNEQUAL = "--stream --task-shares 1,0.4,0.7 --epochs 4 --batch-size 32"


@pytest.mark.parametrize("scenario", ["permuted", "split", "rotated"])
def test_every_boundary_is_found_and_little_is_lost(command, scenario):
    flags = f"{UNEQUAL} --scenario {scenario} --tasks 4 --lambda-man 5"
    found, told = command.train(flags), command.train(flags.replace("--stream", ""), "told")
    boundaries = found["boundaries"]
    assert len(boundaries["true"]) == 3
    assert boundaries["missed"] == boundaries["false"] == []
    assert found["average_accuracy"] > told["average_accuracy"] - 0.04
    banks = RunFolder(command.folder / "run").read_checkpoint()["method"]["memory"]["stored"]
    assert banks["task_ids"].unique().tolist() == [0, 1, 2, 3]


def test_a_stream_that_never_shifts_is_one_task(command):
    results = command.train(f"{UNEQUAL} --scenario rotated --rotation-step 0")
    assert results["boundaries"]["detected"] == []
    assert not any("replay" in entry for entry in results["losses"])  # no true boundary leaked


def noise(count, width, chances, shift=0.0):
    return Samples(
        torch.randn(count, width) + shift, torch.tensor(chances).multinomial(count, True)
    )


@pytest.mark.parametrize(
    ("size", "width", "chances"), [(128, 1, [1.0, 1]), (10, 3, [5.0, 5, 0.05]), (1, 20, [1.0] * 10)]
)
def test_noise_raises_no_alarm_and_staging_stays_bounded(size, width, chances):
    detector = ShiftDetector(len(chances), staging=50)
    assert all(detector.observe(noise(size, width, chances)) is None for _ in range(1500))
    assert len(detector.staged()) == 50
    assert sum(len(y) for _, y in detector.state_dict()["staged"]) < 50 + size


def test_the_snapshot_holds_nothing_from_after_the_shift():
    detector = ShiftDetector(2, staging=100)
    batches = [noise(32, 8, [1.0, 1], shift) for shift in 20 * [0] + [50] + 5 * [0] + 3 * [50]]
    *quiet, ended = map(detector.observe, batches)
    assert quiet == 28 * [None]  # one odd batch is no shift
    assert len(ended) == 100
    assert ended.x.max() < 10
    assert detector.staged().x.min() > 10


def test_a_stream_resumes_exactly(command, monkeypatch):
    write = RunFolder.write_checkpoint

    def write_then_interrupt(folder, state):
        write(folder, state)
        raise KeyboardInterrupt

    flags = "--stream --tasks 3 --epochs 1"
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_checkpoint", write_then_interrupt)
        command.error(f"train {flags} --out run")
    assert command.train(f"{flags} --resume")["losses"] == command.train(flags, "whole")["losses"]


def test_scoring_boundaries():
    score = score_boundaries([100, 200, 300], [50, 102, 110, 221, 320])
    assert (score["delays"], score["missed"], score["false"]) == ([2, 20], [200], [50, 110, 221])
