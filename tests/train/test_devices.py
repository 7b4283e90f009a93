"""What the trainer does for GPUs, as far as the CPU can show it. tests/pretend has the rest."""

import pytest
import torch

from camels_train.config import Config
from camels_train.devices import resolve_device
from camels_train.errors import UserError
from camels_train.storage import RunFolder
from camels_train.team import Team
from camels_train.training import Trainer
from support.small_runs import assert_same_course


@pytest.fixture
def apple_gpu(monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)


@pytest.mark.parametrize("name", ["mps", "mps:0"])
def test_mps_is_taken_where_it_exists(apple_gpu, name):
    assert resolve_device(Config(device=name)) == torch.device(name)


def test_mps_is_refused_where_it_cannot_serve(apple_gpu, monkeypatch):
    with pytest.raises(UserError, match="With several processes, give --device cuda"):
        resolve_device(Config(device="mps"), Team(size=2))
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="--device mps is not there"):
        resolve_device(Config(device="mps"))


def test_cudnn_is_deterministic_for_just_as_long_as_the_run(small_runs, monkeypatch):
    cudnn, step, seen = torch.backends.cudnn, Trainer.step, set()

    def step_and_look(*arguments):
        seen.add((cudnn.deterministic, cudnn.benchmark))
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", step_and_look)
    monkeypatch.setattr(cudnn, "benchmark", True)
    small_runs.interrupt("run", "cpu", after_epochs=1)
    assert seen == {(True, False)}
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)


def test_a_checkpoint_without_the_devices_generator_resumes(small_runs):
    small_runs.interrupt("older", "cpu", after_epochs=2)
    checkpoint = small_runs.checkpoint("older")
    del checkpoint["device_random"]
    RunFolder(small_runs.folder / "older").write_checkpoint(checkpoint)
    assert_same_course(small_runs.train("older", "cpu"), small_runs.train("whole", "cpu"))
