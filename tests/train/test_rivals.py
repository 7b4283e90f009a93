"""The methods that keep a further network: iCaRL, CLS-ER, TLR and HVCL."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn import functional as F

import camels_train
from camels_train.experiments.methods.icarl import herd
from camels_train.experiments.methods.tlr import cramer_wold
from camels_train.experiments.models.mixtures import Mixture, with_mixtures
from support.quick_methods import QUICK_OPTIONS
from support.small_runs import assert_same_course, write_images
from support.stepping import before_the_last_task, build, next_draws, train

RIVALS = "cls-er", "hvcl", "hvcl-gr", "icarl", "tlr"


def accuracy(model, file):
    return np.mean(model.predict(file).labels == np.load(file)["y_test"].astype(str))


@pytest.mark.parametrize(
    ("method", "model"), [*itertools.product(RIVALS, ["mlp", "resnet18"]), ("hvcl", "dla")]
)
def test_a_run_resumes_and_its_folder_predicts_what_was_scored(small_runs, method, model):
    settings = {"method": method, "model": model, "augment": "crop-flip", "epochs": 2}
    settings |= {"tasks": 2, "batch_size": 18, **QUICK_OPTIONS.get(method, {})}
    small_runs.interrupt("resumed", "cpu", after_epochs=3, **settings)
    resumed, whole = (small_runs.train(name, "cpu", **settings) for name in ("resumed", "whole"))
    assert_same_course(resumed, whole)
    stored = camels_train.load(resumed.folder)
    torch.testing.assert_close(*(m.predict(small_runs.data)[1:] for m in (stored, whole.model)))
    assert accuracy(stored, small_runs.data) == pytest.approx(whole["average_accuracy"])


@pytest.mark.parametrize("method", ["cls-er", "icarl"])
def test_a_further_stage_adds_classes_and_keeps_the_old(small_runs, method):
    first = small_runs.train("run", "cpu", method=method, epochs=25, lr=3e-3).folder
    more = write_images(small_runs.folder / "more.npz", [6, 7])
    model = camels_train.learn(first, data=more, epochs=40).model
    assert accuracy(model, small_runs.data) > 0.9
    assert accuracy(model, more) > 0.9


def test_herding_takes_the_row_that_best_restores_the_mean():
    z = torch.randn(30, 5)
    picks = herd(z, 40).tolist()
    assert sorted(picks) == list(range(30))
    for count in range(8):
        errors = ((z[picks[:count]].sum(0) + z) / (count + 1) - z.mean(0)).norm(dim=1)
        errors[picks[:count]] = math.inf
        assert picks[count] == errors.argmin()


def test_icarl_keeps_the_first_of_each_herd_as_room_shrinks():
    trainer = build("icarl", buffer=28)
    tasks = [task.train() for task in trainer.scenario.tasks[:2]]
    for number, samples in enumerate(tasks):
        trainer.method.end_task(samples, number)
    stored, zeros = trainer.method.memory.contents(), tasks[0].where(tasks[0].y == 0)
    assert stored.y.bincount().tolist() == 7 * [4]
    expected = zeros.x[herd(F.normalize(trainer.model.snapshot(zeros.x)), 4)]
    assert sorted(stored.x[stored.y == 0].tolist()) == sorted(expected.tolist())


@pytest.mark.parametrize("scenario", ["split", "permuted"])
def test_icarl_distils_old_classes_unless_they_return(scenario):
    trainer, batch = before_the_last_task("icarl", scenario=scenario)
    teacher = copy.deepcopy(trainer.model)
    trainer.step(batch)
    (replay,) = next_draws(trainer)
    x, y = torch.cat([batch.x, replay.x]), torch.cat([batch.y, replay.y])
    targets = F.one_hot(y, 10).float()
    taught = (slice(None), slice(7)) if scenario == "split" else (slice(40, None), slice(None))
    targets[taught] = teacher(x).sigmoid()[taught].detach()
    expected = F.binary_cross_entropy_with_logits(trainer.model(x), targets)
    torch.testing.assert_close(trainer.method.losses(batch)["loss"], expected)


def test_icarl_needs_classes():
    x = torch.randn(40, 3)
    with pytest.raises(ValueError, match="--method icarl needs classes"):
        camels_train.train((x, x[:, 0]), target="regression", method="icarl")


def test_cls_er_matches_the_average_that_knows_each_sample_better():
    trainer, batch = before_the_last_task("cls-er", consistency=3.0, stable_rate=0.3)
    method, (replay,) = trainer.method, next_draws(trainer)
    both = torch.stack([method.stable(replay.x), method.plastic(replay.x)])
    better = both.softmax(dim=2)[:, torch.arange(12), replay.y].argmax(dim=0)
    assert set(better.tolist()) == {0, 1}
    x, y = torch.cat([batch.x, replay.x]), torch.cat([batch.y, replay.y])
    matching = F.mse_loss(trainer.model(replay.x), both[better, torch.arange(12)])
    expected = F.cross_entropy(trainer.model(x), y) + 3 * matching
    torch.testing.assert_close(method.losses(batch)["loss"], expected)


def test_cls_er_moves_each_average_at_its_rate_and_predicts_with_the_stable_one():
    trainer, batch = before_the_last_task("cls-er", decay=0.8, stable_rate=1e-9)
    stable, plastic = (copy.deepcopy(vars(trainer.method)[n].head) for n in ("stable", "plastic"))
    trainer.step(batch)
    expected = 0.8 * plastic.weight + 0.2 * trainer.model.head.weight
    torch.testing.assert_close(trainer.method.plastic.head.weight, expected)
    assert torch.equal(trainer.state_dict()["predictor"]["head.weight"], stable.weight)
    assert trainer.history.accuracy_matrix[0][0] < 0.5  # that of the untrained weights


@pytest.mark.parametrize("size", ["buffer", "replay_batch"])
def test_cls_er_has_statistics_even_if_it_replays_single_rows(size):
    encoder = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64))
    trainer = train(build("cls-er", backbone=encoder, **{size: 1}), 1)
    torch.testing.assert_close(*(list(m.buffers()) for m in (trainer.predictor, trainer.model)))


def test_the_cramer_wold_distance_is_the_mean_over_projections():
    x, y = torch.randn(20, 60), 1.5 * torch.randn(30, 60) + 0.5
    smoothing = torch.cat([x, y]).var() * (4 / 60) ** 0.4
    directions, grid = F.normalize(torch.randn(1000, 60)).T, torch.linspace(-10, 10, 101)

    def density(points):
        return Normal((points @ directions)[..., None], smoothing.sqrt()).log_prob(grid).exp()

    integrals = (density(x).mean(0) - density(y).mean(0)).square().sum(dim=1) * 0.2
    assert cramer_wold(x, y) == pytest.approx(integrals.mean().item(), rel=0.1)
    assert cramer_wold(x, x).abs() < 1e-6


def test_tlr_keeps_a_new_task_where_the_last_one_lay():
    def distance(strength):
        trainer = train(build("tlr", strength=strength, generator_steps=100, epochs=10), 10)
        first, second = (task.test.x for task in trainer.scenario.tasks[:2])
        before = F.normalize(trainer.model.snapshot(first))
        return cramer_wold(F.normalize(train(trainer, 20).model.snapshot(second)), before)

    assert distance(30.0) < distance(0.0) / 5


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(3, 4), (50, 2, 3)), (nn.Conv2d(3, 4, 3, 2, 1), (50, 3, 5, 5))],
    ids=["linear", "convolution"],
)
def test_a_mixture_is_the_expert_that_its_gate_chooses(layer, shape):
    mixture, x = Mixture(layer, 3).eval(), torch.randn(shape)
    nn.init.zeros_(mixture.gate.bias)
    chosen = mixture.gate(x if x.ndim == 3 else x.mean(dim=(2, 3))).argmax(dim=-1)
    assert chosen.unique().numel() > 1
    for expert, (weight, bias) in enumerate(
        zip(mixture.weight.chunk(3), mixture.bias.chunk(3), strict=True)
    ):
        alone = torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)
        torch.testing.assert_close(mixture(x)[chosen == expert], alone[chosen == expert])
    assert not torch.equal(mixture.train()(x), mixture(x))


def test_only_plain_trainable_layers_become_mixtures():
    shared, frozen = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
    grouped, words, tied = nn.Conv2d(2, 2, 1, groups=2), nn.Embedding(2, 2), nn.Linear(2, 2)
    tied.weight = words.weight
    model = with_mixtures(nn.Sequential(shared, shared, frozen, grouped, words, tied), 2)
    assert list(map(type, model[:2])) == [Mixture, Mixture]
    assert list(model[2:]) == [frozen, grouped, words, tied]
    assert model[0] is model[1]


def test_hvcl_adds_the_divergences_from_the_last_task():
    encoder = nn.Flatten()  # so that the head is the one mixture
    trainer, batch = before_the_last_task("hvcl", backbone=encoder, expert_beta=2, gate_beta=3)
    head, before = trainer.model.head, copy.deepcopy(trainer.model.head)
    for weight in head.parameters():
        weight.data += torch.randn_like(weight) / 10
    z = F.normalize(trainer.model.embed(batch.x))
    experts = kl_divergence(
        *(Normal(h.weight, h.log_spread.exp()[:, None]) for h in (head, before))
    )
    now, then = (Categorical(logits=each.gate(z)) for each in (head, before))
    entropy = now.entropy().mean() + Categorical(now.probs.mean(dim=0)).entropy()
    apart = sum(F.mse_loss(*each.chunk(2)) for each in (head.weight, head.log_spread.exp()))
    determinant = 1 - (-2 * apart / head.size**2).exp()
    losses = trainer.method.losses(batch)
    added = 2 * experts.mean() + 3 * kl_divergence(now, then).mean()
    torch.testing.assert_close(losses["diversity"], entropy - determinant)
    expected = losses["current"] + added + 0.01 * losses["diversity"]
    torch.testing.assert_close(losses["loss"], expected)


def test_generative_replay_keeps_classes_that_hvcl_alone_forgets():
    def first_task(method, **options):
        trainer = build(method, tasks=2, epochs=15, lr=5e-3, expert_beta=0.01, **options)
        return train(trainer, 30).history.accuracy_matrix[-1][0]

    assert first_task("hvcl") < 0.2
    assert first_task("hvcl-gr", generator_steps=100, generated=500) > 0.6


def test_generative_replay_refuses_token_ids():
    tokens, encoder = torch.randint(9, (40, 3)), nn.Embedding(9, 4)
    with pytest.raises(ValueError, match="integers, such as token ids"):
        camels_train.train((tokens, tokens[:, 0] % 4), model=encoder, method="hvcl-gr")
