"""One call per step: its loss, and what it keeps."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from camels_ext import _collecting
from camels_ext.losses import camels_loss
from camels_ext.memory import _pool
from camels_ext.rehearsal import Rehearsal
from support.states import assert_same, through_a_file

METHODS = ["er", "derpp", "camels", "camels-plus"]


def task(first, count=40):
    return torch.randn(count, 5), first + torch.arange(count) % 2


def moved_on(method, task_loss=F.cross_entropy, **options):
    """A rehearsal that has stored one task, and whose weights have changed since."""
    torch.manual_seed(0)
    encoder, head = nn.Linear(5, 16), nn.Linear(16, 4)
    options = {"method": method, "head": head, "replay_batch": 6, "seed": 0} | options
    rehearsal = Rehearsal(encoder, task_loss, 10, **options)
    rehearsal.observe(*task(0))
    rehearsal.end_task()
    before = copy.deepcopy(nn.Sequential(encoder, head)).requires_grad_(False)
    for weight in (encoder.weight, head.weight):
        weight.data += 0.2 * torch.randn_like(weight)
    return rehearsal, head, before


@pytest.mark.parametrize("method", METHODS)
def test_the_loss_and_its_gradient_are_the_methods_formula(method):
    rehearsal, head, before = moved_on(method)
    encoder, memory, (x, y) = rehearsal.encoder, copy.deepcopy(rehearsal.memory), task(2, 8)
    torch.randint(2**62, (), generator=memory.generator)  # as the first step of a task does
    old, second = memory.sample(6), memory.sample(6)
    z, z_old = encoder(x), encoder(old.x)
    margins = torch.tensor([1.0, 1, 0, 0]) * 0.55 * math.log(20 / 5) * (method == "camels-plus")
    expected = F.cross_entropy(head(z) - margins, y) + F.cross_entropy(head(z_old) - margins, old.y)
    size = expected.item()
    if method == "derpp":
        expected = expected + 0.1 * F.mse_loss(head(encoder(second.x)), before(second.x))
    if method == "camels":
        expected = expected + size * camels_loss(z, z_old, old.z_ref, lambda_orth=0.1)
    if method == "camels-plus":
        anchor = (F.normalize(z_old) - F.normalize(old.z_ref)).square().sum(dim=1).mean()
        error = F.mse_loss(head(z_old), before(old.x))
        expected = expected + size * 0.1 * anchor / (anchor.item() + 0.003) + 0.1 * error
    actual = rehearsal.observe(x, y)
    torch.testing.assert_close(actual, expected)
    weights = [encoder.weight, head.weight]
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (actual, expected)))


@pytest.mark.parametrize("method", ["camels", "camels-plus"])
def test_the_weights_follow_the_task_losses_units_unless_they_are_given(method):
    def gradient(factor, **weights):
        rehearsal = moved_on(method, lambda z, y: factor * F.cross_entropy(z, y), **weights)[0]
        return torch.autograd.grad(rehearsal.observe(*task(2)), rehearsal.encoder.weight)[0]

    torch.testing.assert_close(gradient(1000) / 1000, gradient(1))
    assert not gradient(0).any()
    fixed = {"lambda_man": 0.0, "lambda_orth": 0.0, "lambda_logits": 0.0}
    once, twice = (gradient(0, lambda_anchor=weight, **fixed) for weight in (1.0, 2.0))
    assert once.any()
    torch.testing.assert_close(2 * once, twice)


def test_new_and_replayed_rows_share_one_training_pass_on_fresh_views():
    encoder, calls = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 4)), []
    rehearsal = Rehearsal(encoder, F.cross_entropy, 10, replay_batch=3, augment=lambda x: x + 100)
    x, y = task(0, 10)
    rehearsal.observe(x, y)
    rehearsal.end_task()
    encoder.register_forward_pre_hook(lambda own, args: calls.append((own.training, args[0])))
    rehearsal.observe(x[:4], y[:4])
    ((is_training, seen),) = calls
    assert is_training
    assert torch.equal(seen[:4], x[:4] + 100)
    assert (seen[4:, None] == x + 100).all(dim=2).any(dim=1).tolist() == [True] * 3
    assert sorted(rehearsal.memory.contents().x.tolist()) == sorted(x.tolist())


def test_without_gradients_it_only_scores_the_batch():
    rehearsal, head, _ = moved_on("camels-plus", augment=torch.zeros_like)
    before, (x, y) = rehearsal.state_dict(), task(0)
    with torch.no_grad():
        assert rehearsal.observe(x, y) == F.cross_entropy(head(rehearsal.encoder(x)), y)
    assert_same(rehearsal.state_dict(), before)


@pytest.fixture
def often_thinned(monkeypatch):
    monkeypatch.setattr(_pool, "_STAGING_ROWS", 3)


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    st.integers(4, 50),
    st.integers(1, 30),
    st.integers(1, 3),
)
def test_epochs_store_each_sample_once_and_count_it_once(
    often_thinned, sizes, capacity, batch, epochs
):
    y = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    x = torch.stack([torch.arange(len(y)), y], dim=1).float()
    rehearsal = Rehearsal(nn.Identity(), F.cross_entropy, capacity)
    for _ in range(epochs):
        for rows in torch.randperm(len(y)).split(batch):
            reused = x[rows]
            rehearsal.collect(reused, y[rows])
            reused.zero_()
    rehearsal.end_task()
    stored = rehearsal.memory.contents()
    assert len(stored.x.unique(dim=0)) == len(stored.x) == min(capacity, len(y))
    assert torch.equal(stored.x[:, 1], stored.y.float())
    assert torch.equal(stored.x, stored.z_ref)
    held = stored.y.bincount(minlength=len(sizes))
    assert ((held == torch.tensor(sizes)) | (held >= held.max() - 1)).all()
    margins = -rehearsal.with_margin(torch.zeros(1, len(sizes)), y[:1] - 9, 1)
    torch.testing.assert_close(margins[0], (torch.tensor(sizes) / held).log())


def test_early_and_late_samples_of_a_stream_have_equal_chances(often_thinned):
    early = 0
    for seed in range(60):
        rehearsal = Rehearsal(nn.Identity(), None, 10, seed=seed)
        for x in torch.arange(100.0)[:, None].split(10):
            rehearsal.collect(x)
        rehearsal.end_task()
        early += int((rehearsal.memory.contents().x < 40).sum())
    assert 200 < early < 280


@pytest.mark.parametrize("method", ["camels", "camels-plus"])
def test_a_long_stream_is_never_held_beside_more_than_the_memory(
    monkeypatch, often_thinned, method
):
    monkeypatch.setattr(_collecting, "_SMALL_BYTES", 0)
    rehearsal = Rehearsal(nn.Identity(), F.cross_entropy, 400, method=method)
    for first in (0, 2, 4):
        for _ in range(150):
            rehearsal.collect(*task(first, 8))
        pooled = rehearsal._collector.pool.table.rows.columns["x"]
        assert len(pooled) + len(rehearsal.memory) < 2 * 400
        rehearsal.end_task()
        stored = rehearsal.memory.table.rows.columns["x"]
        assert stored.data_ptr() == pooled.data_ptr() or first > 0
    assert sorted(rehearsal.memory.contents().y.bincount().tolist()) == [66, 66, 67, 67, 67, 67]


@pytest.mark.parametrize("carry", ["state", "pickle"])
@pytest.mark.parametrize("method", METHODS)
def test_it_goes_on_alike_from_the_middle_of_a_task(often_thinned, method, carry):
    rehearsal, other = moved_on(method)[0], moved_on(method, seed=5)[0]
    batches = [task(1, 9) for _ in range(6)]
    for batch in batches[:3]:
        rehearsal.observe(*batch)
    if carry == "pickle":
        other = pickle.loads(pickle.dumps(rehearsal))
    else:
        other.load_state_dict(through_a_file(rehearsal.state_dict()))
    assert [other.observe(*b) for b in batches] == [rehearsal.observe(*b) for b in batches]
    for each in (rehearsal, other):
        each.end_task()
    assert_same(other.state_dict(), rehearsal.state_dict())


def test_a_failed_end_keeps_what_was_collected():
    rehearsal = moved_on("camels")[0]
    rehearsal.observe(*task(2))
    weight = rehearsal.encoder.weight.data.clone()
    rehearsal.encoder.weight.data.fill_(math.nan)
    with pytest.raises(ValueError, match="NaN"):
        rehearsal.end_task()
    rehearsal.encoder.weight.data.copy_(weight)
    rehearsal.end_task()
    assert sorted(rehearsal.memory.contents().y.bincount().tolist()) == [2, 2, 3, 3]
    with pytest.raises(ValueError, match="no samples have been collected"):
        rehearsal.end_task()
    assert rehearsal.tasks_done == 2


def test_store_makes_a_streams_samples_replayable_within_its_task():
    rehearsal = Rehearsal(nn.Linear(5, 4), F.cross_entropy, 8)
    for first in (0, 2):
        rehearsal.observe(*task(first))
        rehearsal.store()
    assert "replay" in rehearsal.terms
    stored = rehearsal.memory.contents()
    assert (stored.y.bincount().tolist(), stored.task_ids.tolist()) == ([2] * 4, [0] * 8)
    rehearsal.end_task()
    margins = rehearsal.with_margin(torch.zeros(1, 4), torch.tensor([9]), 1)
    torch.testing.assert_close(margins, torch.full((1, 4), -math.log(20 / 2)))


def test_classes_that_keep_returning_push_no_other_out_of_the_memory_or_the_replay():
    rehearsal = Rehearsal(nn.Identity(), F.cross_entropy, 20)
    rehearsal.end_task([(torch.randn(50, 5), torch.arange(50) % 10)])
    for _ in range(14):
        rehearsal.end_task([task(0)])
    assert rehearsal.memory.contents().y.bincount().tolist() == [2] * 10
    assert sorted(rehearsal.memory.sample(10).y.tolist()) == list(range(10))


@pytest.mark.parametrize(
    ("balance", "of_the_second", "negative"),
    [("class", 11, None), ("task", 6, None), (lambda x, y: x[:, 0] < 0, 6, 6)],
)
def test_the_user_says_what_is_balanced(balance, of_the_second, negative):
    rehearsal = Rehearsal(nn.Identity(), F.cross_entropy, 12, balance=balance)
    for prices in (torch.full((33,), 10**12), 10**12 + 1 + torch.arange(33) % 11):
        rehearsal.collect(torch.arange(-3.0, 30)[:, None], prices)
        rehearsal.end_task()
    stored = rehearsal.memory.contents()
    assert stored.task_ids.sum() == of_the_second
    assert negative in (None, (stored.x < 0).sum())


def test_resizing_keeps_the_balance_and_the_margins_follow():
    rehearsal = moved_on("camels-plus")[0]
    rehearsal.resize(4)
    assert rehearsal.memory.contents().y.bincount().tolist() == [2, 2]
    margins = rehearsal.with_margin(torch.zeros(1, 2), torch.tensor([9]), 1)
    torch.testing.assert_close(margins, torch.full((1, 2), -math.log(20 / 2)))
    rehearsal.observe(*task(2))
    rehearsal.resize(30)
    rehearsal.end_task()
    assert rehearsal.memory.contents().y.bincount().tolist() == [2, 2, 13, 13]


@pytest.mark.parametrize("taker", ["task_loss", "head"])
@pytest.mark.parametrize("named", [False, True])
def test_each_rows_task_reaches_a_function_that_asks_for_it(taker, named):
    seen = []

    def record(z, tasks):
        seen.append((z[:, 0].tolist(), tasks.tolist()))
        return z

    if taker == "head":
        rehearsal = Rehearsal(nn.Identity(), lambda z, y: z.sum(), 8, head=record, method="derpp")
    else:
        rehearsal = Rehearsal(nn.Identity(), lambda z, y, tasks: record(z, tasks).sum(), 8)
    for own in ([7, 8, 7, 8], [3] * 4, [7] * 4) if named else ([0] * 4, [1] * 4, [2] * 4):
        x = torch.stack([torch.tensor(own), torch.randn(4)], dim=1)
        rehearsal.observe(x, torch.arange(4) % 2, task=torch.tensor(own) if named else None)
        rehearsal.end_task()
    assert all(marked == tasks for marked, tasks in seen)
    assert max(len(set(tasks)) for _, tasks in seen) > 1


def test_a_head_may_grow_and_a_state_may_lack_logits():
    heads = [nn.Linear(16, 4)]
    state = moved_on("er")[0].state_dict()
    rehearsal = moved_on("derpp", head=lambda z: heads[-1](z))[0]
    rehearsal.load_state_dict(state)
    for first in (2, 4, 6):
        heads.append(nn.Linear(16, first + 2))
        loss = rehearsal.observe(*task(first))
        assert torch.autograd.grad(loss, heads[-1].weight)[0].isfinite().all()
        rehearsal.end_task()
    assert rehearsal.terms["logits"] > 0
    stored = rehearsal.state_dict()["memory"]["stored"]
    known = stored["logits"].isfinite().sum(dim=1)
    assert torch.equal(known, torch.tensor([0, 4, 6, 8])[stored["task_ids"]])


def test_a_compiled_step_matches_eager():
    torch.compiler.reset()

    def losses(wrap):
        rehearsal = moved_on("camels-plus")[0]
        step = wrap(rehearsal.observe)
        return [step(*task(1, 8)) for _ in range(3)]

    torch.testing.assert_close(losses(torch.compile(backend="eager")), losses(lambda step: step))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "derpp"}, ValueError, "need head="),
        ({"margin": 0.5}, ValueError, "need head="),
        ({"method": "er", "task_loss": None}, ValueError, "needs a task_loss"),
        ({"augment": "flip"}, TypeError, "augment must be callable"),
        ({"balance": "labels"}, ValueError, "balance must be one of"),
        ({"balance": lambda x, y: x}, TypeError, r"integers of shape \(40,\)"),
        ({"padding": "max_length"}, TypeError, "padding must be a number"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    options = {"task_loss": F.cross_entropy, "capacity": 4} | options
    with pytest.raises(error, match=message):
        Rehearsal(nn.Identity(), **options).observe(*task(0))


@pytest.mark.parametrize("method", ["er", "camels-plus"])
def test_storing_in_pieces_keeps_each_sample_once_and_gives_each_the_same_chance(method):
    rehearsal = Rehearsal(nn.Identity(), F.cross_entropy, 100, method=method, seed=0)
    x = torch.randn(2100, 3, generator=torch.Generator().manual_seed(0))
    x[2000:, 0] = 9
    for piece in 3 * x.split(2000):
        rehearsal.collect(piece)
        rehearsal.store()
        rehearsal.load_state_dict(through_a_file(rehearsal.state_dict()))
    stored = rehearsal.memory.contents().x
    assert len(stored.unique(dim=0)) == 100
    assert (stored[:, 0] == 9).sum() < 20


def test_a_task_may_be_named_in_some_steps_and_data_cannot_drop_it():
    rehearsal = Rehearsal(nn.Identity(), None, 8)
    rehearsal.collect(*task(0, 2))
    rehearsal.collect(*task(2, 2), task=3)
    with pytest.raises(ValueError, match="given task="):
        rehearsal.end_task([task(2)])
    rehearsal.end_task()
    assert sorted(rehearsal.memory.contents().task_ids.tolist()) == [0, 0, 3, 3]


def test_a_head_for_each_task_gets_it_though_it_is_optional_and_has_no_margin():
    def head(z, task=None):
        seen.update(task.tolist())
        return z

    seen, (x, y) = set(), task(0)
    rehearsal = Rehearsal(nn.Identity(), F.cross_entropy, 4, method="camels-plus", head=head)
    rehearsal.end_task([(x, y)])
    rehearsal.observe(x, y)
    assert seen == {0, 1}
    assert rehearsal.terms["current"] == F.cross_entropy(x, y)


def test_the_modules_that_a_head_function_calls_store_logits_in_eval_mode():
    layers = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(5))
    options = {"method": "derpp", "head": lambda z: layers(z)}
    rehearsal = Rehearsal(nn.Identity(), F.cross_entropy, 4, **options)
    rehearsal.end_task([task(0)])
    assert layers.training
    assert layers[1].num_batches_tracked == 0
    layers.eval()
    rehearsal.observe(*task(2))
    assert rehearsal.terms["logits"] == 0


def test_a_models_own_loss_counts_once():
    class Model(nn.Module):
        def forward(self, x):
            return {"z": x, "loss": x.mean()}

    rehearsal = Rehearsal(Model(), lambda output, _: output["loss"], 2, method="er")
    rehearsal.end_task([torch.ones(2, 3)])
    assert rehearsal.observe(torch.zeros(6, 3)) == rehearsal.terms["joined"] == 0.25
