"""A head whose inputs are added, dropped or coded anew."""

import pytest
import torch

from camels_ext.head import RidgeHead


def head_for(names, **options):
    head = RidgeHead(1, **{"random_features": 128, "normalize": False} | options)
    head.change_inputs(["none"], names)
    return head


def rows(count, width, seed):
    z = torch.randn(count, width, generator=torch.Generator().manual_seed(seed)) / width**0.5
    return z, (z[:, 0] * z[:, 1] > 0) + 2 * (z[:, 2] > 0)


def teach(head, z, y):
    head.update(z, y, held_out=torch.arange(len(y)) % 8 == 0)
    head.solve()


def test_an_input_that_comes_later_is_one_that_was_zero():
    (first, first_y), later = rows(400, 4, 0), rows(400, 4, 1)
    first[:, 1] = 0
    staged, whole = head_for(["c", "spare", "a", "d"]), head_for(list("abcd"))
    teach(staged, first[:, [2, 1, 0, 3]], first_y)
    before = staged(first[:, [2, 1, 0, 3]])
    staged.change_inputs(["c", "spare", "a", "d"], list("abcd"))
    torch.testing.assert_close(staged(first), before, atol=1e-3, rtol=0)
    teach(whole, first, first_y)
    for head in (staged, whole):
        teach(head, *later)
    torch.testing.assert_close(staged(later[0]), whole(later[0]), atol=1e-3, rtol=0)


def test_growing_past_the_linear_features_keeps_the_answers_and_the_state_loads():
    names, (z, y) = [str(n) for n in range(2100)], rows(200, 4, 0)
    head = head_for(names[:4], random_features=16)
    teach(head, z, y)
    before = head(z)
    head.change_inputs(names[:4], names)
    loaded = RidgeHead(2100, random_features=16, normalize=False)
    loaded.load_state_dict(head.state_dict())
    wide = torch.nn.functional.pad(z, (0, 2096))
    torch.testing.assert_close(loaded(wide), before, atol=1e-3, rtol=0)
    assert loaded.input_moments() is None


def test_recoded_sums_answer_rows_in_the_new_coding():
    def accuracy(head, z, y):
        return float((head(z).argmax(dim=1) == y).float().mean())

    def recoded(z):
        return z * torch.tensor([0.4, -1, 1, 2]) + 0.2

    (z, y), (test, test_y), made_up = rows(2000, 4, 0), rows(2000, 4, 1), rows(1500, 4, 2)[0]
    head, direct = (head_for(list("abcd"), random_features=256) for _ in range(2))
    teach(head, z, y)
    teach(direct, recoded(z), y)
    assert accuracy(head, recoded(test), test_y) < 0.5
    head.recode(made_up, recoded(made_up))
    head.solve()
    assert accuracy(head, recoded(test), test_y) > accuracy(direct, recoded(test), test_y) - 0.02


def test_rows_that_are_made_lifelike_come_near_the_real_ones_where_they_may():
    def off_the_circle(z):
        return float((z[:, :2].norm(dim=1) - 1).abs().mean())

    (z, y), made_up = rows(2000, 4, 0), rows(1500, 4, 1)[0] * 1.4
    z[:, :2] /= z[:, :2].norm(dim=1, keepdim=True)
    head = head_for(list("abcd"))
    teach(head, z, y)
    moved = head.lifelike(made_up, (torch.arange(4) < 3).expand(1500, 4))
    assert off_the_circle(moved) < off_the_circle(made_up) / 2
    assert torch.equal(moved[:, 3], made_up[:, 3])


def test_the_moments_are_those_of_the_rows():
    head, (z, y) = head_for(list("abcd")), rows(300, 4, 0)
    teach(head, z + 1, y)
    mean, covariance = head.input_moments()
    torch.testing.assert_close(mean.float(), z.mean(dim=0) + 1)
    torch.testing.assert_close(covariance.float(), z.T.cov(correction=0))


def test_what_cannot_be_changed_is_named():
    head, (z, y) = head_for(list("abcd")), rows(100, 4, 0)
    with pytest.raises(RuntimeError, match="no sums"):
        head.recode(z, z)
    with pytest.raises(ValueError, match="4 distinct names"):
        head.change_inputs(list("abcc"), list("abcd"))
    with pytest.raises(ValueError, match="at least one"):
        head.change_inputs(list("abcd"), [])
    head.update(z, y)
    with pytest.raises(RuntimeError, match="wait for solve"):
        head.change_inputs(list("abcd"), list("abc"))
    head.solve()
    head.carry(z, 2 * z)
    with pytest.raises(RuntimeError, match="has been carried"):
        head.recode(z, z)
