"""The parts that `Rehearsal` and the trainer share."""

import doctest
import math

import pytest
import torch
from torch import nn

from camels_ext import margin, recipes, replay
from camels_ext.margin import OldClassMargin
from camels_ext.memory import ReplayMemory
from camels_ext.replay import evaluating, logit_loss


@pytest.mark.parametrize("module", [margin, recipes, replay])
def test_the_docstrings_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > failed == 0


def test_logits_that_are_masked_or_unknown_are_left_out():
    logits = torch.tensor([[1.0, -math.inf, 5, 5, 5]], requires_grad=True)
    loss = logit_loss(logits, torch.tensor([[4.0, 0, math.nan, -1000]]))
    assert loss == 9
    assert torch.autograd.grad(loss, logits)[0].tolist() == [[-6, 0, 0, 0, 0]]


def test_evaluating_stops_all_dropout_and_gives_each_part_its_mode_back():
    recurrent, frozen = nn.LSTM(4, 4, num_layers=2, dropout=0.5), nn.BatchNorm1d(4).eval()
    model, x = nn.Sequential(nn.Dropout(0.5), frozen, recurrent), torch.randn(9, 4)
    with evaluating(model):
        inside = model(x)[0]
    assert [part.training for part in model] == [True, False, True]
    assert recurrent.dropout == 0.5
    torch.testing.assert_close(inside, model.eval()(x)[0])


@pytest.mark.parametrize(
    ("where", "with_gradients"), [("cpu", True), ("meta", False), ("meta", True)]
)
def test_a_recurrent_layer_stays_in_training_mode_only_for_backward_on_a_gpu(where, with_gradients):
    layer = nn.LSTM(4, 4, num_layers=2, dropout=0.5, device=where)
    with torch.set_grad_enabled(with_gradients), evaluating(layer):
        is_kept = where != "cpu" and with_gradients
        assert (layer.training, layer.dropout) == ((True, 0) if is_kept else (False, 0.5))
    assert (layer.training, layer.dropout) == (True, 0.5)


def test_the_margin_follows_the_memory_and_survives_saving():
    memory, own, loaded = ReplayMemory(capacity=4, seed=0), OldClassMargin(), OldClassMargin()
    y = torch.tensor(8 * [0] + 20 * [1])
    memory.add(torch.randn(28, 3), y, torch.randn(28, 4), task=0)
    own.end_task({0: 8, 1: 20}, memory)
    expected = -0.5 * torch.tensor([[math.log(8 / 2), math.log(20 / 2), 0]])
    torch.testing.assert_close(own.lower(torch.zeros(1, 3), 0.5), expected)
    own.count(torch.tensor([1, 2]), classes=3)
    loaded.load_state_dict(own.state_dict(), memory)
    expected[0, 1] = -0.5 * math.log(21 / 3)
    torch.testing.assert_close(loaded.lower(torch.zeros(1, 3), 0.5), expected)


def test_an_unknown_recipe_lists_the_known_ones():
    with pytest.raises(ValueError, match="camels-plus"):
        recipes.recipe("plus")
