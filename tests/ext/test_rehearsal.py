import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from camels_ext.losses import camels_loss
from camels_ext.rehearsal import Rehearsal
from support.states import assert_same


def mean_square(z, _):
    return z.square().mean()


@pytest.fixture
def data():
    return torch.randn(60, 5), (torch.arange(60) >= 54).long()


@pytest.fixture
def rehearsal(data):
    encoder = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 16))
    rehearsal = Rehearsal(encoder, F.cross_entropy, 12, replay_batch=6, seed=0)
    rehearsal.end_task([data])
    return rehearsal


def gradients(loss, module):
    return torch.autograd.grad(loss, list(module.parameters()))


def drift(module):
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.1 * torch.randn_like(weight)


def test_the_first_task_adds_nothing():
    z = torch.full((3, 4), torch.inf, requires_grad=True)
    loss = Rehearsal(nn.Identity(), mean_square, 4).loss(z)
    loss.backward()
    assert loss == 0
    assert not z.grad.any()


def test_the_loss_is_replay_plus_geometry(data):
    encoder = nn.Linear(5, 16)
    weights = {"lambda_man": 3.0, "lambda_orth": 0.5}
    rehearsal = Rehearsal(encoder, F.cross_entropy, 12, replay_batch=6, **weights)
    rehearsal.end_task([data])
    rehearsal.end_task([(-data[0], data[1])])
    drift(encoder)
    x, y, z_ref, tasks = copy.deepcopy(rehearsal.memory).sample(6)
    z, z_replay = encoder(data[0]), encoder(x)
    geometry = camels_loss(z, z_replay, z_ref, tasks, **weights)
    torch.testing.assert_close(rehearsal.loss(z), F.cross_entropy(z_replay, y) + geometry)
    assert sorted(tasks.tolist()) == [0, 0, 0, 1, 1, 1]


def test_dropout_and_batch_norm_do_not_pass_for_drift_or_leak(rehearsal):
    rehearsal.encoder[3].eval()
    rehearsal.loss(torch.randn(2, 16))
    assert rehearsal.terms["manifold"] < 1e-10
    assert rehearsal.encoder[1].num_batches_tracked == 0
    assert [module.training for module in rehearsal.encoder] == [True, True, True, False]


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.rows = list(zip(x, y, strict=True))

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize(
    "wrap",
    [
        TensorDataset,
        Stream,
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=7, shuffle=True),
        lambda x, y: DataLoader(Stream(x, y), batch_size=7),
        lambda x, y: zip(x.split(7), y.split(7), y.split(7), strict=True),
    ],
)
def test_any_data_is_balanced_over_its_classes(data, wrap):
    rehearsal = Rehearsal(nn.Identity(), mean_square, 8)
    rehearsal.end_task(wrap(*data))
    x, y, z_ref, _ = rehearsal.memory.contents()
    assert y.bincount().tolist() == [4, 4]
    assert torch.equal(x, z_ref)
    assert torch.equal(data[1][torch.cdist(x, data[0]).argmin(dim=1)], y)


class TwoInputs(nn.Module):
    def forward(self, x):
        return x["pixels"] / 255 + x["mask.left"][:, None, None]


@pytest.mark.parametrize("form", ["labels", "unpack", "no target", "dict target"])
def test_dicts_keep_their_types_and_reach_the_task_loss(form):
    x = {
        "pixels": torch.randint(256, (9, 4, 4), dtype=torch.uint8),
        "mask.left": torch.rand(9) > 0.5,
    }
    y, seen = x["pixels"][:, 0, 0].double(), []
    rehearsal = Rehearsal(TwoInputs(), lambda z, y: seen.append(y) or z.mean(), 4)
    batch, unpack, find = {
        "labels": (x | {"labels": y}, None, lambda y: y),
        "unpack": (["id", y, x], lambda batch: (batch[2], batch[1]), lambda y: y),
        "no target": (x, None, lambda y: y["pixels"][:, 0, 0].double()),
        "dict target": ((x, {"value": y}), None, lambda y: y["value"]),
    }[form]
    rehearsal.end_task([batch], unpack)
    rehearsal.loss(torch.randn(3, 4, 4))
    stored = rehearsal.memory.contents().x
    assert {k: v.dtype for k, v in stored.items()} == {k: v.dtype for k, v in x.items()}
    assert sorted(find(seen[0]).tolist()) == sorted(stored["pixels"][:, 0, 0].tolist())


def test_a_saved_state_continues_alike(rehearsal, data):
    z, file = torch.randn(4, 16), io.BytesIO()
    rehearsal.loss(z)
    torch.save(rehearsal.state_dict(), file)
    other = Rehearsal(rehearsal.encoder, F.cross_entropy, 12, replay_batch=6, seed=9)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in (rehearsal, other):
        each.end_task([data])
    assert [other.loss(z) for _ in range(5)] == [rehearsal.loss(z) for _ in range(5)]
    assert other.tasks_done == 2
    with pytest.raises(ValueError, match=r"not from Rehearsal\.state_dict"):
        other.load_state_dict(rehearsal.memory.state_dict())


def test_to_moves_the_memory(rehearsal):
    assert rehearsal.to("meta").memory.contents().x.is_meta


def test_autocast_follows_float32(rehearsal, data):
    drift(rehearsal.encoder.eval())
    twin = copy.deepcopy(rehearsal)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = rehearsal.loss(rehearsal.encoder(data[0]))
        rehearsal.end_task([data])
    exact = twin.loss(twin.encoder(data[0]))
    assert mixed != exact
    torch.testing.assert_close(
        gradients(mixed, rehearsal.encoder), gradients(exact, twin.encoder), atol=0.05, rtol=0.05
    )


def test_accumulated_gradients_are_those_of_the_summed_loss(rehearsal, data):
    drift(rehearsal.encoder.eval())
    twin = copy.deepcopy(rehearsal)
    for x in data[0].split(20):
        rehearsal.loss(rehearsal.encoder(x)).backward()
    total = sum(twin.loss(twin.encoder(x)) for x in data[0].split(20))
    accumulated = [weight.grad for weight in rehearsal.encoder.parameters()]
    torch.testing.assert_close(accumulated, gradients(total, twin.encoder))


@pytest.mark.parametrize("compiled", ["step", "encoder"])
def test_compiled_code_matches_eager_over_several_tasks(data, compiled):
    torch.compiler.reset()
    encoder, graphs = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16)), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def train(encoder, wrap):
        rehearsal = Rehearsal(encoder, F.cross_entropy, 12, replay_batch=6, seed=0)
        step, found = wrap(lambda x: rehearsal.loss(encoder(x))), []
        for _ in range(4):
            found += [gradients(step(data[0]), encoder) for _ in range(3)]
            rehearsal.end_task([data])
        return found

    expected = train(copy.deepcopy(encoder), lambda step: step)
    if compiled == "step":
        actual = train(encoder, torch.compile(backend=backend))
    else:
        actual = train(torch.compile(encoder, backend=backend), lambda step: step)
    torch.testing.assert_close(actual, expected)
    assert 1 < len(graphs) < 8  # compiled, and not once for each step


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda x, y: [], ValueError, "held no samples"),
        (lambda x, y: (x, y), TypeError, r"pass \[\(x, y\)\]"),
        (lambda x, y: x, TypeError, "iterable of batches"),
        (lambda x, y: [(x, y), (x[:, :3], y)], ValueError, "pad sequences"),
        (lambda x, y: [(x, y[:5])], ValueError, r"y must have one row for each sample \(60\)"),
        (lambda x, y: [(x, y.float())], ValueError, "y has torch.float32"),
        (lambda x, y: [({"text": "a"}, y)], TypeError, "x.text must be a torch.Tensor"),
        (lambda x, y: [(x * torch.nan, y)], ValueError, "NaN"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(rehearsal, data, bad, error, message):
    before = rehearsal.state_dict()
    with pytest.raises(error, match=message):
        rehearsal.end_task(bad(*data))
    assert_same(rehearsal.state_dict(), before)
    assert rehearsal.encoder.training


def test_a_task_loss_that_is_no_scalar_is_refused(data):
    rehearsal = Rehearsal(nn.Identity(), lambda z, y: z.sum(dim=1), 4)
    rehearsal.end_task([data])
    with pytest.raises(TypeError, match=r"scalar tensor, got \(4,\)"):
        rehearsal.loss(data[0])


def test_camels_plus_anchors_samples_that_cover_the_data():
    x = torch.eye(4).repeat_interleave(torch.tensor([30, 4, 3, 2]), dim=0)
    encoder = nn.Linear(4, 4, bias=False)
    nn.init.eye_(encoder.weight)
    rehearsal = Rehearsal(encoder, lambda z, _: 0 * z.sum(), 4, method="camels-plus")
    rehearsal.end_task(x.split(5))
    assert rehearsal.memory.contents().x.sum(dim=0).tolist() == [1, 1, 1, 1]
    encoder.weight.data.neg_()
    assert rehearsal.loss(x).item() == pytest.approx(4 * 4)


def test_a_returning_classes_margin_shrinks_with_its_new_samples(data):
    def task_loss(z, y):
        return F.cross_entropy(rehearsal.with_margin(z, y), y)

    def margins(label):
        return -rehearsal.with_margin(torch.zeros(1, 3), torch.tensor([label]), strength=2)[0]

    rehearsal = Rehearsal(nn.Linear(5, 3), task_loss, 6)
    assert not margins(0).any()
    rehearsal.end_task([data])
    rehearsal.loss(torch.ones(1, 3))
    with torch.no_grad():
        margins(0)
    expected = 2 * torch.tensor([54 / 3, 6 / 3, 1]).log()
    torch.testing.assert_close(margins(2), expected)
    expected[1] = 2 * math.log(7 / 4)
    torch.testing.assert_close(margins(1), expected)
    state, rehearsal = rehearsal.state_dict(), Rehearsal(nn.Identity(), task_loss, 6)
    rehearsal.load_state_dict(state)
    torch.testing.assert_close(margins(2), expected)
