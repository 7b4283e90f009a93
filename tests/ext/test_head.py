import copy
import doctest
import pickle

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge
from torch import nn
from torch.nn import functional as F

from camels_ext.head import RidgeHead, _ridge
from support.states import assert_same, through_a_file

X, Y = (torch.tensor(part) for part in load_digits(return_X_y=True))
X = X.float()
IS_TEST = torch.arange(len(Y)) % 3 == 0
TRAIN, TEST = (X[~IS_TEST], Y[~IS_TEST]), (X[IS_TEST], Y[IS_TEST])


def fitted(z, y, **options):
    head = RidgeHead(z.shape[1], **{"random_features": 128} | options)
    head.update(z, y)
    head.solve()
    return head


def accuracy(head, z, y):
    return float((head(z).argmax(dim=1) == y).float().mean())


def blobs(sizes, spread, width=32):
    centres = torch.randn(len(sizes), width, generator=torch.Generator().manual_seed(1))
    y = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return centres[y] + spread * torch.randn(len(y), width), y


def test_the_docstrings_example():
    failed, attempted = doctest.testmod(_ridge)
    assert attempted > failed == 0


@pytest.mark.parametrize("target", ["classes", "numbers"])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_and_any_batches_equal_one_fit(target, seed):
    z, y = TRAIN
    whole = fitted(z, y if target == "classes" else y.float(), target=target)
    generator = torch.Generator().manual_seed(seed)
    head = RidgeHead(64, target=target, random_features=128)
    for label in torch.randperm(10, generator=generator):
        rows = (y == label).nonzero()[:, 0]
        for batch in rows[torch.randperm(len(rows), generator=generator)].split(7 + 30 * seed):
            head.update(z[batch], y[batch])
    head.solve()
    assert head.regularization == pytest.approx(whole.regularization, rel=1e-4)
    torch.testing.assert_close(head(TEST[0]), whole(TEST[0]), atol=2e-3, rtol=1e-4)


def test_solving_after_each_class_changes_only_the_sharpness():
    z, y = TRAIN
    head = RidgeHead(64, random_features=128)
    for label in (7, 2, 9, 0, 1, 3, 8, 4, 6, 5):
        head.update(z[y == label], y[y == label])
        head.solve()
        assert accuracy(head, z[y == 7], y[y == 7]) > 0.95
    staged, whole = head(TEST[0]), fitted(z, y)(TEST[0])
    factor = staged.norm() / whole.norm()
    assert 0.6 < factor < 1.6
    torch.testing.assert_close(staged, factor * whole, atol=2e-3, rtol=1e-4)


def test_it_is_ridge_regression_on_its_features():
    z = torch.randn(400, 5)
    y = torch.stack([z[:, 0].sin(), z[:, 1] * z[:, 2]], dim=1) + 1e4
    head = fitted(z, y, target="numbers", normalize=False, random_features=600)
    features = head._features(z / 5**0.5).double()
    centred = y.double() - y.double().mean(dim=0)
    theirs = Ridge(alpha=head.regularization, fit_intercept=False).fit(features, centred)
    expected = torch.tensor(theirs.predict(features)) + y.double().mean(dim=0)
    torch.testing.assert_close(head(z).double(), expected, atol=5e-3, rtol=0)
    assert (head(z) - y).abs().mean() < 0.05


def test_noise_gets_more_regularisation():
    z = torch.randn(2000, 4)
    clean, noisy = (
        fitted(z, z[:, 0].abs() + noise * torch.randn(2000), target="numbers", normalize=False)
        for noise in (0.01, 3)
    )
    assert noisy.regularization > 100 * clean.regularization


def test_the_trial_solution_has_not_seen_the_held_out_rows():
    z, y = torch.randn(240, 300), torch.arange(240) % 2
    head = fitted(z, y)
    held_out = head.is_held_out(z)
    assert 15 < held_out.sum() < 50
    assert accuracy(head, z[held_out], y[held_out]) > 0.85
    assert (head(z, trial=True).argmax(dim=1) == y)[held_out].float().mean() < 0.7


@pytest.mark.parametrize(("classes", "spread"), [(2, 5.0), (10, 2.0), (10, 4.0), (40, 2.5)])
def test_confidence_is_calibrated(classes, spread):
    head = fitted(*blobs([8000 // classes] * classes, spread))
    z, y = blobs([8000 // classes] * classes, spread)
    confidence, chosen = head(z).softmax(dim=1).max(dim=1)
    gaps = (confidence - (chosen == y).float())[confidence.argsort()]
    assert sum(abs(part.sum()) for part in gaps.chunk(5)) / len(y) < 0.05


def test_small_classes_are_found_at_little_cost_to_the_large():
    train, (z, y) = blobs([400] * 8 + [10] * 2, 1.5), blobs([200] * 10, 1.5)
    plain, balanced = fitted(*train, balance=False), fitted(*train)
    small, large = (z[y >= 8], y[y >= 8]), (z[y < 8], y[y < 8])
    assert accuracy(balanced, *small) > accuracy(plain, *small) + 0.4
    assert accuracy(balanced, *large) > accuracy(plain, *large) - 0.01


def test_a_class_without_rows_is_never_the_answer():
    head = fitted(torch.randn(3, 4), torch.tensor([5, 2, 5]))
    assert head(torch.randn(20, 4)).softmax(dim=1).sum(dim=0).nonzero()[:, 0].tolist() == [2, 5]


def test_carrying_undoes_each_linear_move():
    head, z, moved = fitted(*TRAIN), TRAIN[0], TEST[0]
    before = accuracy(head, *TEST)
    for _ in range(2):
        turn = torch.linalg.qr(torch.randn(64, 64))[0]
        moved = moved @ turn
        assert accuracy(head, moved, TEST[1]) < 0.5
        head.carry(z, z := z @ turn)
        assert accuracy(head, moved, TEST[1]) > before - 0.03


def test_its_bytes_are_as_stated_and_hold_no_row():
    head, sizes = RidgeHead(32, random_features=256), []
    for rows in (10, 3000):
        head.update(*blobs([rows] * 10, 1.0))
        assert len(head.state_dict()["waiting.y"]) <= 2048
        head.solve()
        sizes.append(head.nbytes)
    width = 256 + 32 + 1
    stated = 8 * width**2 + 24 * width * 10 + 4 * 32 * 256 + 8 * 32 * 10 + 10_000
    assert sizes[0] == sizes[1] == pytest.approx(stated, rel=0.01)
    assert not any(key.startswith("waiting") for key in head.state_dict())


@pytest.mark.parametrize("is_solved", [False, True])
def test_a_stored_head_goes_on_exactly(is_solved):
    z, y = TRAIN
    model, restored = (nn.Sequential(RidgeHead(64, random_features=64, seed=s)) for s in (1, 2))
    model[0].update(z[y < 5], y[y < 5])
    model[0].carry(z, z + 1)
    if is_solved:
        model[0].solve()
    restored.load_state_dict(through_a_file(model.state_dict()))
    copies = restored, copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for each in (model, *copies):
        each[0].update(z[y >= 5], y[y >= 5])
        each[0].solve()
        assert_same(dict(each.state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": torch.tensor(3)}, "version 3: upgrade"),
        ({"settings": torch.tensor([64, 128, 1, 1])}, "other in_features"),
        ({"solved.weights": None}, "Missing key.*solved.weights"),
        ({"stray": torch.zeros(1)}, "Unexpected key.*stray"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    state = {k: v for k, v in (fitted(*TRAIN).state_dict() | change).items() if v is not None}
    with pytest.raises(RuntimeError, match=message):
        RidgeHead(64, random_features=128).load_state_dict(state)


def test_casts_and_autocast_change_nothing_and_gradients_pass():
    expected = fitted(*TRAIN)(TEST[0])
    with torch.autocast("cpu"):
        head = fitted(*TRAIN).half()
        assert torch.equal(head(TEST[0].bfloat16()), expected)
    z = TEST[0].clone().requires_grad_()
    F.cross_entropy(head(z), TEST[1]).backward()
    assert z.grad.abs().sum() > 0


def test_very_wide_inputs_do_not_widen_the_sums():
    z, y = blobs([20, 20], 1.0, width=5000)
    head = fitted(z, y, random_features=16)
    assert head.state_dict()["sums.grams"].shape[1] == 2048 + 16 + 1
    assert accuracy(head, *blobs([20, 20], 1.0, width=5000)) == 1


@pytest.mark.parametrize(
    ("z", "y", "message"),
    [
        (torch.ones(2, 63), torch.tensor([0, 1]), "63 columns"),
        (torch.ones(2, 64), torch.tensor([0.5, 1]), "an integer for each row"),
        (torch.ones(2, 64), torch.tensor([0]), "an integer for each row"),
        (torch.ones(2, 64), torch.tensor([11, -100]), "from 0"),
        (torch.tensor([[1.0], [torch.nan]]).expand(2, 64), torch.tensor([0, 11]), "row 1 of z"),
    ],
)
def test_bad_rows_are_refused_and_change_nothing(z, y, message):
    head = fitted(*TRAIN)
    before = through_a_file(head.state_dict())
    with pytest.raises(ValueError, match=message):
        head.update(z, y)
    assert_same(dict(head.state_dict()), dict(before))


def test_it_says_what_to_call_first():
    head = RidgeHead(4, random_features=8)
    with pytest.raises(ValueError, match="call update"):
        head.solve()
    head.update(torch.ones(1, 4), torch.tensor([0]))
    with pytest.raises(RuntimeError, match="and then solve"):
        head(torch.ones(1, 4))


def test_without_its_sums_it_predicts_and_refuses_to_learn():
    head, small = fitted(*TRAIN), RidgeHead(64, random_features=128)
    small.load_state_dict({k: v for k, v in head.state_dict().items() if not k.startswith("sums")})
    assert torch.equal(small(TEST[0]), head(TEST[0]))
    with pytest.raises(RuntimeError, match="without its sums"):
        small.update(*TEST)


def test_inference_mode_leaves_it_usable():
    head = RidgeHead(64, random_features=128)
    with torch.inference_mode():
        head.update(TRAIN[0] + 0, TRAIN[1])
        head.solve()
    head.update(*TEST, held_out=[False] * len(TEST[1]))
    z = TEST[0].clone().requires_grad_()
    head(z).sum().backward()
    assert z.grad.abs().sum() > 0
