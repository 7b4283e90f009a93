"""`Adapter`: an encoder learns under an anchor, and its head is carried along."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from camels_ext.adapting import Adapter
from camels_ext.head import RidgeHead
from digits import accuracy, split_digits
from support.states import assert_same

TASKS, TEST = split_digits()


def make(**options):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 12))
    return Adapter(encoder, RidgeHead(12, random_features=128), 100, **{"epochs": 8} | options)


def taught(adapter, tasks=TASKS):
    for task in tasks:
        adapter.learn(*task.tensors)
    return adapter


def test_the_anchor_and_the_carrying_are_both_needed():
    whole = accuracy(taught(make()), TEST)
    assert whole > accuracy(taught(make(epochs=0)), TEST) + 0.03
    assert whole > accuracy(taught(make(lambda_anchor=0)), TEST) + 0.03
    # Under the default anchor the encoder moves so little that rounding could hide the gain.
    loosely_held = accuracy(taught(make(lambda_anchor=0.5)), TEST)
    with mock.patch.object(RidgeHead, "carry"):
        assert loosely_held > accuracy(taught(make(lambda_anchor=0.5)), TEST) + 0.03


def test_a_head_that_has_learned_already_is_carried_from_the_first_task():
    adapter, (x, y) = make(), TASKS[0].tensors
    adapter.head.update(adapter.embed(x), y)
    with mock.patch.object(RidgeHead, "carry") as carry:
        adapter.learn(*TASKS[1].tensors)
    torch.testing.assert_close(carry.call_args.args[1], adapter.embed(TASKS[1].tensors[0]))


def test_frozen_weights_statistics_modes_and_the_random_state_stay():
    adapter = make()
    adapter.encoder[0].requires_grad_(False)
    before, random_state = copy.deepcopy(adapter.encoder.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        taught(adapter, TASKS[:2])
    now = adapter.encoder.state_dict()
    changed = {name for name in before if not torch.equal(before[name], now[name])}
    assert changed == {"1.weight", "1.bias", "3.weight", "3.bias"}
    assert adapter.encoder[1].training
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_loaded_state_learns_on_alike():
    adapter, file = taught(make(), TASKS[:2]), io.BytesIO()
    torch.save(adapter.state_dict(), file)
    loaded = make()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    x = TEST.tensors[0]
    assert torch.equal(taught(loaded, TASKS[2:3])(x), taught(adapter, TASKS[2:3])(x))


@pytest.mark.parametrize(
    ("lr", "change", "error", "message"),
    [
        (1e30, lambda x, y: (x, y), FloatingPointError, "diverged"),
        (None, lambda x, y: (x, y[1:]), ValueError, "y must hold a class"),
        (None, lambda x, y: (x, y.float()), ValueError, "y must hold a class"),
        (None, lambda x, y: (x, y.tolist()), TypeError, "y must be a torch.Tensor"),
        (None, lambda x, y: (x / 0, y), ValueError, "row 0 is not finite"),
    ],
)
def test_a_failure_changes_nothing(lr, change, error, message):
    adapter = taught(make(epochs=1), TASKS[:1])
    adapter.lr, before = lr, copy.deepcopy(adapter.state_dict())
    with pytest.raises(error, match=message):
        adapter.learn(*change(*TASKS[1].tensors))
    assert_same(dict(adapter.state_dict()), dict(before))


def test_rows_of_tokens_may_differ_in_length_between_tasks():
    torch.manual_seed(0)
    encoder = nn.EmbeddingBag(9, 8, padding_idx=0)
    adapter = Adapter(encoder, RidgeHead(8, random_features=32), 20, padding=0)
    for first, length in [(0, 3), (2, 7), (4, 2)]:
        y = first + torch.arange(80) % 2
        lengths = 1 + torch.arange(80) % length
        x = (y[:, None] + 1) * (torch.arange(length) < lengths[:, None])
        adapter.learn(x, y)
        torch.testing.assert_close(adapter.embed(x), encoder(x))
    assert adapter(F.pad(torch.arange(1, 7)[:, None], (0, 4))).argmax(dim=1).tolist() == [*range(6)]


def test_rows_that_the_memory_refuses_are_not_learned():
    encoder = nn.Sequential(nn.Conv1d(1, 8, 1), nn.AdaptiveAvgPool1d(1))
    adapter = Adapter(encoder, RidgeHead(8, random_features=8), epochs=0)
    adapter.learn(torch.randn(40, 1, 4), torch.arange(40) % 2)
    with pytest.raises(ValueError, match="shape"):
        adapter.learn(torch.randn(40, 1, 6), 2 + torch.arange(40) % 2)
    adapter.head.solve()
    assert adapter(torch.randn(1, 1, 4)).shape == (1, 2)
