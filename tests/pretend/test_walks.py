"""Every path of the trainer, off the CPU: as on CUDA, and as on MPS."""

import shutil

import pytest
import torch

import camels_train
from camels_train.experiments import methods
from support.quick_methods import QUICK_OPTIONS
from support.small_runs import assert_same_course, write_images

pytestmark = [
    pytest.mark.pretend,
    pytest.mark.parametrize("device", ["cuda", "mps"], indirect=True),
]

STREAM = {"stream": True, "scenario": "permuted", "tasks": 2, "epochs": 2, "batch_size": 36}
VARIANTS = {
    **{name: {"method": name, **QUICK_OPTIONS.get(name, {})} for name in methods.NAMES},
    "task ids": {"method": "joint", "protocol": "task"},
    "prototypes": {"classifier": "prototype", "memory": "forgetting", "memory_draw": "bank"},
    "filled by steps": {"method": "gem", "memory_fill": "step", "augment": "crop-flip"},
}


@pytest.mark.filterwarnings("ignore:.*trained with task ids")
@pytest.mark.parametrize("variant", VARIANTS)
def test_training_resuming_and_predicting_follow_the_cpu(small_runs, device, variant):
    small_runs.interrupt("device", device, after_epochs=2, **VARIANTS[variant])
    results = small_runs.train("device", device, **VARIANTS[variant])
    assert_same_course(results, small_runs.train("cpu", "cpu", **VARIANTS[variant]), 1e-3)
    actual, expected = (
        camels_train.load(small_runs.folder / name, device=where).predict(small_runs.data)
        for name, where in [("device", device.type), ("cpu", "cpu")]
    )
    torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-3, atol=1e-3)


def test_hvcl_takes_a_model_that_is_on_the_device_already(small_runs, device):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 8))
    expected = small_runs.train("cpu", "cpu", method="hvcl", model=model)
    actual = small_runs.train("device", device, method="hvcl", model=model.to(device))
    assert_same_course(actual, expected, 1e-3)


def test_a_stream_finds_its_shift_across_a_resume(small_runs, device):
    small_runs.interrupt("device", device, after_epochs=3, **STREAM)
    results = small_runs.train("device", device, **STREAM)
    assert results["boundaries"]["delays"] == [2]
    assert results["backend"] == ("reference" if torch.ones(1, device=device).is_mps else "native")
    assert_same_course(results, small_runs.train("cpu", "cpu", **STREAM), 1e-3)


@pytest.mark.parametrize("method", ["camels-plus", "cls-er", "derpp", "er-ace", "gem", "icarl"])
def test_learning_more_classes_follows_the_cpu(small_runs, device, method):
    first = small_runs.train("first", "cpu", method=method).folder
    more = {"data": write_images(small_runs.folder / "more.npz", [6, 7]), "epochs": 1}
    actual, expected = (
        camels_train.learn(shutil.copytree(first, first.with_name(name)), device=name, **more)
        for name in (device.type, "cpu")
    )
    assert len(actual["output_names"]) == 8
    assert_same_course(actual, expected, 1e-3)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_run_moves_between_devices(small_runs, device, precision):
    settings = {"precision": precision, "method": "er"}
    small_runs.interrupt("moved", "cpu", after_epochs=1, **settings)
    small_runs.interrupt("moved", device, after_epochs=2, **settings)
    results = small_runs.train("moved", "cpu", **settings)
    assert_same_course(results, small_runs.train("cpu", "cpu", **settings), 1e-2)
