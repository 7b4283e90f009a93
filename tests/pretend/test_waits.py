"""The counts in docs/cuda.md. tests/gpu holds the main methods to none."""

import numpy as np
import pytest
import torch
from PIL import Image

from camels_ext.losses import camels_loss
from camels_ext.memory import ReplayMemory
from camels_train.experiments.methods import gem
from support.engines import make_batch
from support.quick_methods import QUICK_OPTIONS
from support.small_runs import STEPS_PER_EPOCH
from support.waits import recorded_waits

pytestmark = [pytest.mark.native, pytest.mark.pretend]
LOG = 1


@pytest.mark.parametrize(
    ("settings", "per_step"),
    [
        *(({"method": name}, 0) for name in ("sgd", "ana", "amal", "agem", "ogd", "ewc", "mas")),
        *(({"method": name}, 0) for name in ("cls-er", "hvcl", "icarl")),
        *(({"method": name, **QUICK_OPTIONS[name]}, 0) for name in ("hvcl-gr", "tlr")),
        ({"method": "joint", "protocol": "task", "tasks": 1, "batch_size": 24}, 0),
        ({"protocol": "task", "memory_draw": "bank"}, 0),
        ({"stream": True, "method": "derpp"}, 0),
        ({"precision": "bfloat16"}, 0),
        ({"precision": "float16"}, 0),
        ({"precision": "float16", "optimizer": "sgd"}, 1),
        ({"memory_fill": "step"}, 1),
        ({"method": "derpp", "memory_draw": "even"}, 1),
        ({"backend": "reference"}, 3),
        ({"backend": "reference", "method": "camels-plus"}, 0),
    ],
    ids=str,
)
def test_waits_per_step(small_runs, device, settings, per_step):
    waits = small_runs.waits_by_epoch(device, **settings)[-1]
    assert len(waits) == per_step * STEPS_PER_EPOCH + LOG, waits


def test_the_log_waits_once_in_25_steps_and_at_the_end(small_runs, device):
    (waits,) = small_runs.waits_by_epoch(device, method="sgd", tasks=1, batch_size=1)
    assert len(waits) == 3  # of 72 steps


def test_gem_waits_twice_and_again_where_it_projects(small_runs, device, monkeypatch):
    solve, solved = gem._multipliers, []
    monkeypatch.setattr(gem, "_multipliers", lambda *given: solved.append(1) or solve(*given))
    by_epoch = small_runs.waits_by_epoch(device, method="gem")
    assert solved
    steps_with_a_memory = 2 * STEPS_PER_EPOCH
    expected = 3 * LOG + 2 * steps_with_a_memory + len(solved)
    assert sum(map(len, by_epoch)) == expected, by_epoch


@pytest.mark.parametrize("method", ["camels", "joint"])
def test_images_that_are_read_lazily_add_no_wait(small_runs, device, method):
    arrays, folder = np.load(small_runs.data), small_runs.folder / "pictures"
    for index, (image, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        (folder / "train" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "train" / str(label) / f"{index}.png")
    settings = {"data": str(folder), "image_cache": 0, "image_size": 8, "method": method}
    assert list(map(len, small_runs.waits_by_epoch(device, **settings))) == 3 * [LOG]


@pytest.mark.parametrize(("cover", "count"), [(False, 1), (True, 2)])
def test_the_memory_waits_for_classes_and_to_cover(device, cover, count):
    x, y = torch.randn(8, 3).to(device), (torch.arange(8) % 2).to(device)
    with recorded_waits(device) as waits:
        ReplayMemory(4).add(x, y, x, task=0, cover=cover)
    assert len(waits) == count, waits


def test_the_reference_waits_for_each_direction_of_dependent_rows(device):
    z_current, z_replay, z_ref, task_ids = make_batch(4, 6, 16)
    z_ref[5] = z_ref[0]
    batch = [tensor.to(device) for tensor in (z_current, z_replay, z_ref, task_ids)]
    with recorded_waits(device) as waits:
        loss = camels_loss(*batch, backend="reference")
    assert len(waits) > 3 + 5
    torch.testing.assert_close(loss.cpu(), camels_loss(z_current, z_replay, z_ref, task_ids))
