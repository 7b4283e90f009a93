"""Each method's defining property."""

import copy

import pytest
import torch
from torch.nn import functional as F

from camels_ext.losses import manifold_loss, orthogonality_loss
from camels_train.experiments import methods
from camels_train.experiments.methods._gradients import gradient_of, read_gradient, write_gradient
from camels_train.experiments.methods.base import Batch
from support.quick_methods import QUICK_OPTIONS
from support.stepping import before_the_last_task, build, next_draws, train


def gradient_before_and_after(trainer, batch):
    trainer.model.zero_grad()
    trainer.method.losses(batch)["loss"].backward()
    before = read_gradient(trainer.model)
    trainer.method.adjust_gradients(batch)
    return before, read_gradient(trainer.model)


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x, 0), y)


def test_sgd_trains_on_the_current_batch_alone():
    trainer, batch = before_the_last_task("sgd")
    expected = gradient_of(cross_entropy(trainer.model, *batch[:2]), trainer.model)
    torch.testing.assert_close(gradient_before_and_after(trainer, batch)[1], expected)


def pairwise_distance_loss(z, replay):
    now, then = F.normalize(z), F.normalize(replay.z_ref)
    rows = range(len(z))
    pairs = [(i, j) for i in rows for j in rows if replay.task_ids[i] == replay.task_ids[j]]
    return (
        sum(((now[i] - now[j]).norm() - (then[i] - then[j]).norm()) ** 2 for i, j in pairs)
        / len(z) ** 2
    )


ANCHORING = {
    "camels": lambda z, replay: manifold_loss(z, replay.z_ref, replay.task_ids),
    "ana": lambda z, replay: 2 - 2 * F.cosine_similarity(z, replay.z_ref).mean(),
    "amal": pairwise_distance_loss,
}


@pytest.mark.parametrize("method", ["er", *ANCHORING])
def test_replay_and_its_anchored_forms(method):
    trainer, batch = before_the_last_task(method, lambda_man=50.0, lambda_orth=0.5)
    model, (replay,) = trainer.model, next_draws(trainer)
    expected = cross_entropy(model, *batch[:2]) + cross_entropy(model, *replay[:2])
    if method != "er":
        anchoring = ANCHORING[method](model.embed(replay.x), replay)
        assert anchoring > 1e-5
        expected += 50 * anchoring + 0.5 * orthogonality_loss(model.embed(batch.x), replay.z_ref)
    torch.testing.assert_close(trainer.method.losses(batch)["loss"], expected, rtol=1e-4, atol=0)


def test_derpp_matches_logits_on_one_batch_and_labels_on_another():
    trainer, batch = before_the_last_task("derpp", alpha=0.3, beta=0.7)
    model, (dark, labelled) = trainer.model, next_draws(trainer, 2)
    expected = cross_entropy(model, *batch[:2]) + 0.7 * cross_entropy(model, *labelled[:2])
    expected += 0.3 * F.mse_loss(model(dark.x, 0), dark.z_ref)
    torch.testing.assert_close(trainer.method.losses(batch)["loss"], expected)


def test_derpp_stores_the_logits_from_before_the_step():
    trainer = build("derpp")
    samples, before = trainer.scenario.tasks[0].train(), copy.deepcopy(trainer.model)
    trainer.step(Batch(samples.x[:9], samples.y[:9], 0))
    stored = trainer.method.memory.contents()
    torch.testing.assert_close(stored.z_ref, before(stored.x, 0))


def test_er_ace_never_lets_new_data_push_old_classes_down():
    trainer, batch = before_the_last_task("er-ace")
    losses, head = trainer.method.losses(batch), trainer.model.head.weight
    (from_current,) = torch.autograd.grad(losses["current"], head, retain_graph=True)
    assert from_current.any(dim=1).tolist() == 7 * [False] + 3 * [True]
    assert torch.autograd.grad(losses["loss"] - losses["current"], head)[0].any(dim=1).all()


def adjusted(trainer, batch, gradient):
    write_gradient(trainer.model, gradient)
    trainer.method.adjust_gradients(batch)
    return read_gradient(trainer.model)


def test_agem_never_opposes_the_memory():
    trainer, batch = before_the_last_task("agem", replay_batch=600)
    x, y, *_ = trainer.method.memory.contents()
    remembered = F.normalize(gradient_of(cross_entropy(trainer.model, x, y), trainer.model), dim=0)
    across = torch.randn_like(remembered) / 100
    across -= (across @ remembered) * remembered
    torch.testing.assert_close(adjusted(trainer, batch, across - remembered), across)
    assert torch.equal(adjusted(trainer, batch, across + remembered), across + remembered)


@pytest.mark.parametrize("margin", [0, 0.5])
def test_gem_opposes_no_earlier_task(margin):
    trainer, batch = before_the_last_task("gem", margin=margin)
    x, y, _, tasks = trainer.method.memory.contents()
    losses = (cross_entropy(trainer.model, x[tasks == t], y[tasks == t]) for t in (0, 1))
    remembered = torch.stack([gradient_of(loss, trainer.model) for loss in losses])
    agreeing = torch.linalg.pinv(remembered) @ torch.ones(2)
    assert torch.equal(adjusted(trainer, batch, agreeing), agreeing)
    # Far enough against the first task, and with the second, that the answer is known.
    opposing = (
        agreeing * 1e-3
        - 2 * remembered[0]
        + 50 * torch.linalg.pinv(remembered)[:, 1] * remembered.square().sum()
    )
    after = adjusted(trainer, batch, opposing)
    assert (remembered @ opposing)[0] < 0
    assert F.cosine_similarity(remembered, after[None]).min() > -1e-4
    multipliers = (after - opposing) @ torch.linalg.pinv(remembered)
    assert multipliers[1] == pytest.approx(margin, abs=1e-3)
    assert multipliers[0] == pytest.approx(
        2 - margin * (remembered[0] @ remembered[1] / remembered[0].square().sum()).item(), rel=1e-2
    )


@pytest.mark.parametrize("model", ["mlp", "resnet18"])
def test_ogd_moves_orthogonally_to_the_true_logits_of_earlier_samples(model):
    trainer = build("ogd", model=model, width=2)
    net = trainer.model.eval()
    old, new = (task.train().take(torch.arange(6)) for task in trainer.scenario.tasks[:2])
    trainer.method.end_task(old, 0)
    logits = [net(x[None], 0)[0, y] for x, y in zip(old.x, old.y, strict=True)]
    stored = torch.stack([gradient_of(logit, net) for logit in logits])
    before, after = gradient_before_and_after(trainer, Batch(new.x, new.y, 1))
    basis = torch.linalg.qr(stored.T.double()).Q.float()
    assert (before - after).norm() > 0.05 * before.norm()
    assert (after - (before - basis @ (before @ basis))).norm() < 1e-3 * before.norm()


@pytest.mark.parametrize("method", ["ewc", "mas"])
def test_importance_and_its_penalty(method):
    trainer = build(method, strength=7, samples=2000)
    model, one = trainer.model, trainer.scenario.tasks[0].train().take(torch.zeros(2000).long())
    trainer.method.end_task(one, 0)
    logits = [model(one.x[:1], 0)[0] for _ in range(10)]
    if method == "ewc":  # the Fisher information: an expectation under the model's own beliefs
        terms = (
            z.softmax(0)[c].item() * gradient_of(z.log_softmax(0)[c], model) ** 2
            for c, z in enumerate(logits)
        )
        expected = sum(terms)
    else:
        expected = gradient_of(logits[0].square().sum(), model).abs()
    importance = torch.cat([each.flatten() for each in trainer.method.importance.values()])
    assert (importance - expected).norm() < (0.15 if method == "ewc" else 1e-4) * expected.norm()

    batch = Batch(one.x[:1], one.y[:1], 1)
    assert trainer.method.losses(batch)["penalty"] == 0
    for weight in model.parameters():
        weight.data += 0.1
    losses = trainer.method.losses(batch)
    torch.testing.assert_close(
        losses["loss"], losses["current"] + 7 * 0.01 * importance.sum(), rtol=1e-4, atol=0
    )


def test_joint_starts_afresh_on_all_tasks_so_far():
    trainer, spoiled = train(build("joint", epochs=15), 30), train(build("joint", epochs=15), 15)
    torch.nn.init.zeros_(spoiled.model.head.weight)
    torch.testing.assert_close(train(spoiled, 30).model.state_dict(), trainer.model.state_dict())
    assert min(trainer.history.accuracy_matrix[1][:2]) > 0.7


@pytest.mark.parametrize("protocol", ["class", "task"])
@pytest.mark.parametrize("method", methods.NAMES)
def test_every_method_resumes_exactly(method, protocol, tmp_path):
    settings = {"protocol": protocol, **QUICK_OPTIONS.get(method, {})}
    whole = train(build(method, **settings), 6)
    torch.save(train(build(method, **settings), 3).state_dict(), tmp_path / "state")
    resumed = build(method, **settings)
    resumed.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert train(resumed, 6).history.losses == whole.history.losses


@pytest.mark.parametrize(
    "method", ["camels", "derpp", "ewc", "ogd", "cls-er", "hvcl-gr", "icarl", "tlr"]
)
def test_batch_norm_learns_from_training_steps_alone(method):
    extra = QUICK_OPTIONS.get(method, {})
    trainer = build(method, model="resnet18", width=2, epochs=1, augment="crop-flip", **extra)
    train(trainer, 3)
    norms = [m for m in trainer.model.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    assert {int(norm.num_batches_tracked) for norm in norms} == {trainer.history.steps_done}
    assert all(module.training for module in trainer.model.modules())


def test_the_forgetting_memory_favours_the_task_that_drifted():
    trainer = build("er", memory="forgetting", buffer=90)
    for index, task in enumerate(trainer.scenario.tasks):
        trainer.method.end_task(task.train(), index)
        if index == 0:
            trainer.model.encoder[-1].bias.data += 1
    assert trainer.method.memory.contents().task_ids.bincount().tolist() == [45, 15, 30]


def test_camels_plus_anchors_embeddings_and_asks_a_margin_of_old_classes():
    trainer, batch = before_the_last_task("camels-plus", buffer=40)
    model, config = trainer.model, trainer.method.options
    trainer.step(batch)
    replay = copy.deepcopy(trainer.method.memory).sample(config.replay_batch)
    sizes = torch.cat([task.train().y for task in trainer.scenario.tasks[:2]]).bincount()
    stored = trainer.method.memory.contents().y.bincount()
    margins = F.pad(config.old_class_margin * (sizes / stored).log(), (0, 10 - len(sizes)))
    anchor = (F.normalize(model.embed(replay.x)) - F.normalize(replay.z_ref)).square().sum(1).mean()
    expected = config.lambda_anchor * anchor + sum(
        F.cross_entropy(model(part.x, 0) - margins, part.y) for part in (batch, replay)
    )
    torch.testing.assert_close(trainer.method.losses(batch)["loss"], expected)


def test_the_margin_of_a_class_that_returns_shrinks_as_its_samples_come():
    trainer, batch = before_the_last_task("camels-plus", scenario="permuted", buffer=40)
    trainer.step(batch)
    past = torch.cat([task.train().y for task in trainer.scenario.tasks[:2]]).bincount()
    stored, new = trainer.method.memory.contents().y.bincount(), batch.y.bincount(minlength=10)
    margins = -trainer.method.for_training(torch.zeros(1, 10), 2)[0]
    torch.testing.assert_close(margins, 0.55 * ((past + new) / (stored + new)).log())


@pytest.mark.parametrize("method", ["camels", "camels-plus"])
def test_new_and_replayed_rows_take_one_training_pass(method):
    trainer, batch = before_the_last_task(method, augment="crop-flip")
    passes = []
    trainer.model.encoder.register_forward_hook(lambda m, _, z: passes.append((m.training, len(z))))
    trainer.step(batch)
    assert passes == [(True, 40 + 12)]


def test_in_a_noisy_pass_camels_plus_matches_the_logits_of_each_tasks_end():
    trainer, heads = build("camels-plus", augment="crop-flip", buffer=40), []
    for index, task in enumerate(trainer.scenario.tasks[:2]):
        trainer.method.end_task(task.train(), index)
        heads.append(copy.deepcopy(trainer.model))
        for weight in trainer.model.parameters():
            weight.data += torch.randn_like(weight) / 10
    trainer.method.augment = lambda x: x
    samples, (replay,) = trainer.scenario.tasks[2].train(), next_draws(trainer)
    losses = trainer.method.losses(Batch(samples.x[:9], samples.y[:9], 2))

    then = torch.where(replay.task_ids[:, None] == 0, *(head(replay.x, 0) for head in heads))
    error, anchor = F.mse_loss(trainer.model(replay.x, 0), then), losses["anchor"]
    torch.testing.assert_close(losses["logits"], error)
    shares = 0.1 * anchor / (anchor + 0.003) + 0.2 * error / (error + 1)
    expected = (losses["current"] + losses["replay"]) * (1 + shares)
    torch.testing.assert_close(losses["loss"], expected)


@pytest.mark.parametrize("method", ["camels-plus", "derpp"])
def test_margins_and_stored_logits_resume_exactly(method):
    settings = {"augment": "crop-flip", "old_class_margin": 0.7, "buffer": 40}
    whole, resumed = train(build(method, **settings), 6), build(method, **settings)
    resumed.load_state_dict(train(build(method, **settings), 3).state_dict())
    assert train(resumed, 6).history.losses == whole.history.losses
