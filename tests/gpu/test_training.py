"""The trainer on a device."""

import pytest
import torch

import camels_train
from camels_train.experiments.models import backbones
from support.small_runs import assert_same_course

pytestmark = [pytest.mark.native, pytest.mark.gpu]


def test_camels_follows_the_cpu_with_both_terms_live(small_runs, device):
    results = small_runs.train("device", device, epochs=4)
    assert results["backend"] == "native"
    assert min(results["diagnostics"][-1].values()) > 0
    assert_same_course(results, small_runs.train("cpu", "cpu", epochs=4), tolerance=1e-2)


def test_a_resumed_run_ends_with_the_same_bits(small_runs, device, monkeypatch):
    """Convolutions need cuDNN's deterministic mode for that, and dropout the device's generator."""
    build = backbones.build_encoder
    monkeypatch.setattr(
        backbones,
        "build_encoder",
        lambda *given: torch.nn.Sequential(build(*given), torch.nn.Dropout()),
    )
    settings = {"model": "resnet18", "augment": "crop-flip", "tasks": 2, "batch_size": 18}
    whole = small_runs.train("whole", device, **settings)
    small_runs.interrupt("resumed", device, after_epochs=1, **settings)
    assert_same_course(small_runs.train("resumed", device, **settings), whole)
    weights = (small_runs.checkpoint(name)["model"] for name in ("resumed", "whole"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_every_precision_learns(small_runs, device, precision):
    results = small_runs.train("run", device, precision=precision, tasks=2, epochs=4, lr=1e-2)
    assert results["average_accuracy"] > 0.9


@pytest.mark.parametrize("augment", ["none", "crop-flip"])
@pytest.mark.parametrize("method", ["camels", "camels-plus", "er", "derpp", "er-ace"])
def test_only_the_log_waits(small_runs, device, method, augment):
    if device.type == "cpu":
        pytest.skip("the CPU has no device to wait for")
    by_epoch = small_runs.waits_by_epoch(device, method=method, augment=augment)
    assert list(map(len, by_epoch)) == [1, 1, 1], by_epoch


@pytest.mark.parametrize("classifier", ["linear", "prototype"])
def test_prediction_agrees_with_the_cpu(small_runs, device, classifier):
    small_runs.train("run", device, classifier=classifier)
    actual, expected = (
        camels_train.load(small_runs.folder / "run", device=name).predict(small_runs.data)
        for name in (device.type, "cpu")
    )
    assert actual.labels == expected.labels
    torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-3, atol=1e-4)
