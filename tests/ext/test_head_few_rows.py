"""Classes of a few rows, against logistic regression on the same rows."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from camels_ext.head import RidgeHead


def alike(sizes, seed):
    """Classes in families of five, with noise that is far wider along a few axes."""
    fixed, own = (torch.Generator().manual_seed(each) for each in (99, seed))
    families = torch.randn(8, 96, generator=fixed).repeat_interleave(5, dim=0)
    centres = families + 0.5 * torch.randn(40, 96, generator=fixed)
    y = torch.arange(40).repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(y), 96, generator=own) * torch.logspace(0.5, -0.2, 96)
    return F.normalize(centres[y] + noise), y


def fitted(z, y, state=None):
    head = RidgeHead(96, random_features=512)
    if state:
        head.load_state_dict(state(head.state_dict()))
    head.update(z, y)
    head.solve()
    return head


def rivals(z, y):
    return (
        LogisticRegression(C=c, class_weight="balanced", max_iter=1000).fit(z.numpy(), y.numpy())
        for c in (1, 10, 100)
    )


def accuracy(head, z, y):
    return float((head(z).argmax(dim=1) == y).float().mean())


@pytest.mark.parametrize("rows", [5, 10])
def test_it_is_level_with_the_best_logistic_regression(rows):
    train, test = alike([rows] * 40, 0), alike([100] * 40, 1)
    assert accuracy(fitted(*train), *test) > max(r.score(*test) for r in rivals(*train)) - 0.005


def test_a_small_class_is_recalled_as_often_as_by_balanced_logistic_regression():
    train, (z, y) = alike([5, 100, 100, 100, 100] * 8, 0), alike([100] * 40, 1)
    head, rival = fitted(*train), max(rivals(*train), key=lambda each: each.score(z, y))
    assert accuracy(head, z[y % 5 == 0], y[y % 5 == 0]) >= rival.score(z[y % 5 == 0], y[y % 5 == 0])
    assert accuracy(head, z, y) >= rival.score(z, y)


def test_a_state_from_before_the_cosines_goes_on_without_them():
    train, test = alike([5] * 40, 0), alike([100] * 40, 1)
    old = fitted(*train, lambda state: {k: v for k, v in state.items() if "cosines" not in k})
    assert not old.state_dict()["tuning.uses_cosines"]
    assert accuracy(fitted(*train), *test) > accuracy(old, *test) + 0.01
