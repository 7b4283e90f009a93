"""A head whose rows are joined from parts, and one that learns tags."""

import pytest
import torch

from camels_ext.head import RidgeHead


def joined(count, seed):
    """Eight inputs that tell the class roughly, and forty that do not."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(4, (count,), generator=generator)
    z = torch.randn(count, 48, generator=generator)
    z[:, :8] += 2 * torch.eye(8)[y]
    return z, y


def fitted(z, y, **options):
    head = RidgeHead(z.shape[1], random_features=256, **options)
    head.update(z, y)
    head.solve()
    return head


def reloaded(head, **options):
    twin = RidgeHead(head.in_features, random_features=256, **options)
    twin.load_state_dict(head.state_dict())
    return twin


def test_a_useless_part_does_no_harm():
    (z, y), (test, truth) = joined(400, 0), joined(4000, 1)
    head = fitted(z, y, parts=[8, 40])
    outputs = head(test), fitted(z[:, :8], y)(test[:, :8]), fitted(z, y)(test)
    in_parts, alone, as_one = ((each.argmax(dim=1) == truth).float().mean() for each in outputs)
    assert in_parts > alone - 0.01 > as_one
    assert head.part_weights[1] < head.part_weights[0] / 3 == 1 / 3
    assert torch.equal(reloaded(head, parts=[8, 40])(test), outputs[0])


def test_a_quick_solve_keeps_the_parts_weights():
    z, y = joined(401, 0)
    warm = fitted(z[:400], y[:400], parts=[8, 40])
    cold, before = reloaded(warm, parts=[8, 40]), warm(z).softmax(dim=1)
    warm.prepare()
    for head in (warm, cold):
        head.update(z[400:], y[400:])
        head.solve(quick=True)
    torch.testing.assert_close(warm(z), cold(z), atol=1e-3, rtol=0)
    assert (warm(z).softmax(dim=1) - before).abs().mean() < 0.02


@pytest.mark.parametrize(("first", "last"), [(4, 6), (4, 2100), (2100, 2102)])
def test_new_inputs_join_the_last_part_and_no_feature_reads_two(first, last):
    head = RidgeHead(3 + first, parts=[3, first], random_features=16, normalize=False)
    head.change_inputs(*([str(n) for n in range(3 + width)] for width in (first, last)))
    z, features = torch.randn(1, 3 + last), head._features
    for part, inputs in enumerate([slice(3), slice(3, None)]):
        moved = z.clone()
        moved[:, inputs] += 1
        changes = (features(moved) != features(z))[0, :-1]
        assert features.feature_parts[changes].unique().tolist() == [part]


def test_recoding_one_part_leaves_the_sums_of_the_other():
    (z, y), scale = joined(600, 0), torch.tensor([1 / 3] * 8 + [1 / 7] * 4)
    z, made_up = z[:, :12] * scale, torch.randn(4000, 12) * scale * (torch.arange(12) >= 8)
    change = torch.tensor([1.0] * 8 + [2.0] * 4)
    head, right = (fitted(x, y, parts=[8, 4], normalize=False) for x in (z, z * change))
    is_first = torch.cat([head._features.feature_parts == 0, torch.tensor([True])])
    before = head._sums.gram(0) + head._sums.gram(1)
    head.recode(made_up, made_up * change)
    after, wanted = (each._sums.gram(0) + each._sums.gram(1) for each in (head, right))
    torch.testing.assert_close(after[is_first][:, is_first], before[is_first][:, is_first])
    linear = slice(256, None)
    assert (after - wanted)[linear, linear].norm() < 0.05 * (before - wanted)[linear, linear].norm()


def tagged(count, seed, noise):
    generator = torch.Generator().manual_seed(seed)
    z = torch.randn(count, 6, generator=generator)
    return z, z + noise * torch.randn(count, 6, generator=generator) > 1.3 * (1 + noise**2) ** 0.5


@pytest.mark.parametrize("noise", [0.3, 3])
def test_tags_are_calibrated_and_their_threshold_is_near_the_best(noise):
    head = fitted(*tagged(4000, 0, noise), target="tags", normalize=False)
    z, y = tagged(8000, 1, noise)
    chances = reloaded(head, target="tags", normalize=False)(z).sigmoid()

    def f1(threshold):
        return 2 * (y & (chances >= threshold)).sum() / (y.sum() + (chances >= threshold).sum())

    assert f1(head.threshold) > max(map(f1, torch.linspace(0.02, 0.9, 45))) - 0.02
    for some in (chances >= head.threshold, chances < head.threshold):
        assert abs(chances[some].mean() - y[some].float().mean()) < 0.04


def test_tags_may_widen_and_be_dropped_while_rows_wait_for_a_solve():
    z, y = tagged(400, 0, 0.3)
    y[:200, 4:] = False
    head = RidgeHead(6, target="tags", random_features=256)
    head.update(z[:200], y[:200, :4].float())
    head.update(z[200:], y[200:])
    head.map_classes([4, -1, 0, 1, 2, 3])
    head.solve()
    whole = fitted(z, y[:, [2, 3, 4, 5, 0]], target="tags")
    torch.testing.assert_close(head(z), whole(z), atol=1e-3, rtol=0)
    assert head.threshold == pytest.approx(whole.threshold)


def test_bad_arguments():
    with pytest.raises(ValueError, match="parts must add up to in_features"):
        RidgeHead(5, parts=[2, 2])
    head = fitted(*tagged(50, 0, 0.3), target="tags")
    with pytest.raises(ValueError, match=r"must hold 0 or 1 in the shape \(rows, tags\)"):
        head.update(torch.randn(2, 6), torch.tensor([1, 0]))
    with pytest.raises(ValueError, match="tags cannot be joined"):
        head.map_classes([0, 0, 1, 2, 3, 4])
    with pytest.raises(RuntimeError, match="has no tags"):
        _ = fitted(*joined(50, 0)).threshold
