"""The parts that `Rehearsal` and the trainer share."""

import doctest
import math

import pytest
import torch
from torch import nn

from camels_ext import margin, recipes, replay
from camels_ext.losses import CamelsLoss, camels_loss
from camels_ext.margin import OldClassMargin
from camels_ext.memory import ReplayBatch, ReplayMemory
from camels_ext.replay import ReplayStep, evaluating


@pytest.mark.parametrize("module", [margin, recipes, replay])
def test_the_docstrings_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > failed == 0


def mean_square(z, _):
    return z.square().mean()


def test_joined_and_separate_steps_are_the_same_formula():
    encoder, x = nn.Linear(5, 16), torch.randn(7, 5)
    old = ReplayBatch(torch.randn(6, 5), torch.ones(6), torch.randn(6, 16), torch.arange(6) % 2)
    step = ReplayStep(encoder, mean_square, CamelsLoss(3.0, 0.5, return_terms=True))
    terms = camels_loss(
        encoder(x), encoder(old.x), old.z_ref, old.task_ids, lambda_man=3.0, lambda_orth=0.5
    )
    expected = mean_square(encoder(old.x), old) + terms
    joined = [step.joined(x, old, same_in_eval=same)[1] for same in (False, True)]
    for losses in (step.separate(encoder(x), old), *joined):
        torch.testing.assert_close(losses["loss"], expected)
        torch.testing.assert_close(
            *(
                torch.autograd.grad(loss, encoder.weight, retain_graph=True)
                for loss in (losses["loss"], expected)
            )
        )


def test_augmentation_reaches_the_task_loss_and_not_the_geometry():
    x = torch.randn(6, 16)
    step = ReplayStep(nn.Identity(), mean_square, CamelsLoss(return_terms=True))
    old = ReplayBatch(x, torch.ones(6), x, torch.zeros(6).long())
    z, losses = step.joined(x[:2], old, augment=lambda inputs: inputs + 5, same_in_eval=True)
    assert torch.equal(z, x[:2] + 5)
    torch.testing.assert_close(losses["replay"], mean_square(x + 5, old))
    assert losses["manifold"] < 1e-10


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
    own.release(torch.tensor([1, 2]))
    loaded.load_state_dict(own.state_dict(), memory)
    expected[0, 1] = 0
    torch.testing.assert_close(loaded.lower(torch.zeros(1, 3), 0.5), expected)


def test_an_unknown_recipe_lists_the_known_ones():
    with pytest.raises(ValueError, match="camels-plus"):
        recipes.recipe("plus")
