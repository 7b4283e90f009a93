"""Every method, with models that are not like ours."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

from camels_train.experiments import methods
from camels_train.experiments.methods.base import Batch
from support.own_tasks import FEATURES, encoder, three_tasks, train
from support.quick_methods import QUICK_OPTIONS
from support.small_runs import assert_same_course
from support.trainers import make_trainer


class Awkward(nn.Module):
    """Has frozen weights and statistics, unused weights, dropout, BatchNorm, and branches."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Sequential(nn.Linear(FEATURES, 16), nn.BatchNorm1d(16))
        self.frozen.requires_grad_(False).eval()
        self.unused = nn.Linear(2, 2)
        self.rest = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.1))

    def forward(self, x):
        return self.rest(self.frozen(x if x.abs().max() < 1000 else x / 1000))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(FEATURES, 8)
        self.layers = nn.GRU(8, 16, num_layers=2, dropout=0.2, batch_first=True)

    def forward(self, tokens):
        return self.layers(self.words(tokens))[0][:, -1]


def learns_each_task(results):
    """On the training loss, which shows it even where the method holds the model back."""
    first, *_, last = [entry["current"] for entry in results["losses"] if entry["task"] == 0]
    return last < 0.7 * first and len(results["accuracy_matrix"]) == 3


@pytest.mark.parametrize("method", methods.NAMES)
def test_frozen_parts_stay_and_a_last_batch_of_one_trains(method):
    model, own = Awkward(), QUICK_OPTIONS.get(method, {})
    results = train(model=model, method=method, batch_size=31, epochs=6, lr=0.03, **own)
    trained = results.model.network.encoder
    for part in ("frozen",) if "hvcl" in method else ("frozen", "unused"):  # it rebuilds layers
        expected = getattr(model, part).state_dict()
        torch.testing.assert_close(getattr(trained, part).state_dict(), expected, rtol=0, atol=0)
    assert not torch.equal(trained.rest[0].weight, model.rest[0].weight)
    assert learns_each_task(results)


@pytest.mark.parametrize("method", [name for name in methods.NAMES if name != "hvcl-gr"])
def test_a_recurrent_model_of_token_ids(method):
    tasks = [(x.argsort(dim=1)[:, -3:], y) for x, y in three_tasks()]
    own = QUICK_OPTIONS.get(method, {})
    assert learns_each_task(train(tasks, model=Reader, method=method, lr=0.03, **own))


@pytest.mark.parametrize("method", methods.NAMES)
def test_an_encoder_that_is_frozen_whole(method):
    model, own = encoder().requires_grad_(False), QUICK_OPTIONS.get(method, {})
    results = train(model=model, method=method, lr=0.03, **own)
    assert {name.split(".")[0] for name in results.model.network.trainable()} == {"head"}
    assert learns_each_task(results)


SINGLE_SAMPLES = [{"method": "ewc", "samples": 4}, {"method": "camels", "batch_size": 31}]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("wrap", [nn.Sequential, torch.jit.script], ids=["eager", "scripted"])
@pytest.mark.parametrize("settings", SINGLE_SAMPLES)
def test_batch_norm_without_running_statistics_is_named_at_a_single_sample(settings, wrap):
    model = nn.Sequential(nn.Linear(FEATURES, 16), nn.BatchNorm1d(16, track_running_stats=False))
    with pytest.raises(ValueError, match="Turn track_running_stats on"):
        train(model=wrap(model), epochs=1, **settings)


@pytest.mark.parametrize("settings", SINGLE_SAMPLES)
def test_an_encoder_that_ends_in_squeeze_takes_a_single_sample(settings):
    class Squeezing(nn.Sequential):
        def forward(self, x):
            return super().forward(x).squeeze()

    squeezing = train(model=lambda: Squeezing(encoder()), epochs=1, **settings)
    assert_same_course(squeezing, train(model=encoder, epochs=1, **settings))


def around(layer):
    return nn.Sequential(layer, nn.ReLU(), nn.Linear(16, 16))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "model",
    [
        lambda: around(nn.utils.weight_norm(nn.Linear(FEATURES, 16))),
        lambda: around(prune.l1_unstructured(nn.Linear(FEATURES, 16), "weight", 0.2)),
        lambda: nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d()),
        lambda: torch.jit.script(nn.Sequential(nn.Linear(FEATURES, 16), nn.BatchNorm1d(16))),
    ],
    ids=["weight_norm", "pruned", "lazy", "scripted"],
)
def test_a_model_that_deepcopy_refuses(model):
    assert learns_each_task(train(model=model, epochs=4))


def test_sparse_embeddings():
    tasks = [(x.argsort(dim=1)[:, -1:], y) for x, y in three_tasks()]
    assert learns_each_task(train(tasks, model=nn.EmbeddingBag(FEATURES, 16, sparse=True)))


def test_a_model_that_changes_its_input_does_not_change_the_data():
    class Halving(nn.Module):
        def __init__(self, in_place):
            super().__init__()
            self.layers, self.in_place = encoder(), in_place

        def forward(self, x):
            return self.layers(x.div_(2) if self.in_place else x / 2)

    assert_same_course(train(model=lambda: Halving(True)), train(model=lambda: Halving(False)))


def test_a_model_that_cannot_take_the_inputs():
    with pytest.raises(ValueError, match=r"failed on a batch of torch.float32 of shape \(2, 12\)"):
        train(model=nn.Linear(5, 5))


def test_the_callers_default_type_is_left_alone_and_changes_nothing():
    tasks, expected = three_tasks(), train()
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_course(train(tasks), expected)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


class LastStep(nn.GRU):
    def forward(self, x):
        return super().forward(x.view(-1, 4, 8))[0][:, -1]


@pytest.mark.parametrize(
    "noisy",
    [nn.Dropout(0.5), FunctionalDropout(), LastStep(8, 32, 2, batch_first=True, dropout=0.5)],
    ids=["layer", "functional", "recurrent"],
)
def test_dropout_of_any_kind_makes_camels_plus_match_the_stored_logits(noisy):
    for last, is_matched in [(noisy, True), (nn.Identity(), False)]:
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), last)
        trainer = make_trainer(model, method="camels-plus", replay_batch=12)
        samples = trainer.scenario.tasks[0].train()
        trainer.method.end_task(samples, 0)
        losses = trainer.method.losses(Batch(samples.x[:9], samples.y[:9], 1))
        assert ("logits" in losses) == is_matched


@pytest.mark.parametrize("model", ["dla", "resnet18"])
def test_our_convolutional_models_take_a_last_batch_of_one(small_runs, model):
    small_runs.train("run", "cpu", model=model, batch_size=23, tasks=3)
    assert small_runs.checkpoint("run")["history"]["steps_done"] == 3 * 2
