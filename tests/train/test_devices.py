"""What the trainer does for GPUs, as far as the CPU can show it. tests/pretend has the rest."""

import pytest
import torch

from camels_train.devices import resolve_device
from camels_train.distributed import Ranks
from camels_train.errors import UserError
from camels_train.experiments.engine.trainer import Trainer


@pytest.fixture
def apple_gpu(monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)


@pytest.mark.parametrize("name", ["mps", "mps:0"])
def test_mps_is_taken_where_it_exists(apple_gpu, name):
    assert resolve_device(name) == torch.device(name)


def test_mps_is_refused_where_it_cannot_serve(apple_gpu, monkeypatch):
    with pytest.raises(UserError, match="With several processes, give --device cuda"):
        resolve_device("mps", Ranks(size=2))
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="--device mps is not there"):
        resolve_device("mps")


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
