"""The head's algebra, each step beside a plain refit."""

import copy
import pickle

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

from camels_ext.head import RidgeHead
from support.states import assert_same, through_a_file

X, Y = (torch.tensor(part) for part in load_digits(return_X_y=True))
X = X.float()
Z, LABELS, QUERIES = X[:1200], Y[:1200], X[1200:]
TARGETS = pytest.mark.parametrize("target", ["classes", "numbers"])


def fitted(z, y, target="classes", weights=None, quick=False, **options):
    head = RidgeHead(z.shape[1], target=target, **{"random_features": 128} | options)
    head.update(z, as_target(y, target), weights=weights)
    head.solve(quick=quick)
    return head


def as_target(y, target):
    return y if target == "classes" else y.float()


def assert_answers_alike(head, refit, atol=5e-3):
    """The sharpness of the logits depends on the history, so it is taken out."""
    ours, theirs = head(QUERIES), refit(QUERIES)
    if head.target == "classes":
        ours = ours * theirs.norm() / ours.norm()
    torch.testing.assert_close(ours, theirs, atol=atol * float(theirs.std()), rtol=0)


@TARGETS
def test_removed_rows_never_came(target):
    weights = torch.rand(1200) + 0.5
    head = fitted(Z, LABELS, target, weights)
    head.remove(Z[700:], as_target(LABELS[700:], target), weights=weights[700:])
    head.solve()
    assert head.rows == 700
    assert_answers_alike(head, fitted(Z[:700], LABELS[:700], target, weights[:700]), atol=0.03)


@TARGETS
def test_a_new_label_replaces_the_old(target):
    wrong = torch.where(torch.arange(1200) < 300, (LABELS + 1) % 10, LABELS)
    head = fitted(Z, wrong, target)
    head.relabel(Z[:300], as_target(wrong[:300], target), as_target(LABELS[:300], target))
    head.solve()
    assert_answers_alike(head, fitted(Z, LABELS, target))


def test_wrong_labels_that_are_put_right_do_not_blunt_the_logits():
    wrong = torch.where(torch.arange(1200) < 600, torch.randint(10, (1200,)), LABELS)
    head = fitted(Z, wrong)
    head.relabel(Z[:600], wrong[:600], LABELS[:600])
    head.solve()
    mended, refit = (
        h(QUERIES).softmax(dim=1).amax(dim=1).mean() for h in (head, fitted(Z, LABELS))
    )
    assert abs(mended - refit) < 0.03


@TARGETS
def test_merged_heads_are_one_head(target):
    is_low = LABELS < 5
    head, other = (fitted(Z[rows], LABELS[rows], target) for rows in (is_low, ~is_low))
    before = copy.deepcopy(other.state_dict())
    head.merge(other)
    head.solve()
    assert_answers_alike(head, fitted(Z, LABELS, target))
    assert_same(other.state_dict(), before)


@pytest.mark.parametrize("options", [{"seed": 1}, {"random_features": 64}, {"normalize": False}])
def test_heads_with_other_features_are_not_merged(options):
    with pytest.raises(ValueError, match="differ"):
        fitted(Z, LABELS).merge(fitted(Z, LABELS, **options))


def test_joined_classes_are_one_class():
    head = fitted(Z, LABELS)
    head.map_classes([label // 2 for label in range(10)])
    head.solve()
    assert_answers_alike(head, fitted(Z, LABELS // 2))


def test_the_rows_of_a_dropped_class_can_still_be_removed():
    head, is_nine = fitted(Z, LABELS), LABELS == 9
    head.map_classes([*range(9), -1])
    head.solve()
    assert head(QUERIES).shape[1] == 9
    head.remove(Z[is_nine], torch.full((int(is_nine.sum()),), -1))
    head.solve()
    assert_answers_alike(head, fitted(Z[~is_nine], LABELS[~is_nine]), atol=0.03)


@TARGETS
def test_only_the_ratios_of_weights_matter(target):
    weights = torch.rand(1200) + 0.1
    assert_answers_alike(*(fitted(Z, LABELS, target, scale * weights) for scale in (1, 1e4)))


def test_the_heavier_of_two_labels_wins():
    both, labels = torch.cat([Z, Z]), torch.cat([LABELS, (LABELS + 1) % 10])
    weights = torch.tensor([1.0, 4.0]).repeat_interleave(1200)
    answers = fitted(both, labels, weights=weights)(Z).argmax(dim=1)
    assert (answers == labels[1200:]).float().mean() > 0.95


@TARGETS
def test_fading_is_a_weight_on_the_earlier_rows(target):
    head = fitted(Z[:600], LABELS[:600], target)
    head.fade(0.25)
    head.update(Z[600:], as_target(LABELS[600:], target))
    head.solve()
    weights = torch.tensor([0.25, 1.0]).repeat_interleave(600)
    assert_answers_alike(head, fitted(Z, LABELS, target, weights))


@TARGETS
def test_a_quick_solve_is_the_exact_one_at_the_same_penalty(target):
    head = fitted(Z[:1100], LABELS[:1100] % 9, target, quick=True)
    penalty, y = head.regularization, as_target(LABELS, target)
    for row in range(1100, 1140):  # the class 9 is new
        head.fade(0.999)
        head.update(Z[row : row + 1], y[row : row + 1])
        head.solve(quick=True)
    head.relabel(Z[1139:1140], y[1139:1140], y[:1])
    anew = pickle.loads(pickle.dumps(head))  # which has to factor its sums
    for each in (head, anew):
        each.solve(quick=True)
    assert not head.is_tuned
    assert head.regularization == pytest.approx(penalty * 0.999**40)
    torch.testing.assert_close(head(QUERIES), anew(QUERIES), atol=1e-3, rtol=0)


def test_quick_solves_choose_the_penalty_again_in_time():
    head, tuned = fitted(Z[:300], LABELS[:300], quick=True), 0
    for rows in torch.arange(300, 1200).split(10):
        head.update(Z[rows], LABELS[rows])
        head.solve(quick=True)
        tuned += head.is_tuned
    assert 8 < tuned < 20
    ours, theirs = (each(QUERIES).argmax(dim=1) for each in (head, fitted(Z, LABELS)))
    assert (ours == theirs).float().mean() >= 0.99


def test_a_copy_is_independent():
    head = fitted(Z[:600], LABELS[:600], quick=True)
    before, twin = copy.deepcopy(head.state_dict()), copy.copy(head)
    for rows in (slice(600, 601), slice(601, None)):
        head.fade(0.9)
        head.update(Z[rows], LABELS[rows])
        head.solve(quick=True)
    head.remove(Z[:5], LABELS[:5], weights=torch.full((5,), 0.81))
    head.solve()
    assert_same(twin.state_dict(), before)


def test_the_compact_state_is_half_the_size_and_learns_on_alike():
    assert "sums.units" not in fitted(Z, LABELS).compact_state_dict()  # its penalty is too low
    noisy = Z + 8 * torch.randn(Z.shape)
    head, restored = fitted(noisy[:600], LABELS[:600]), RidgeHead(64, random_features=128)
    state = head.compact_state_dict()
    assert 2 * state["sums.grams"].nbytes == head.state_dict()["sums.grams"].nbytes
    restored.load_state_dict(through_a_file(state))
    for each in (head, restored):
        each.update(noisy[600:], LABELS[600:])
        each.solve()
    assert_answers_alike(restored, head)


def test_rounding_errors_do_not_give_a_removed_row_back():
    """With few rows, whatever lies outside their span is a trace of the one that is gone."""
    z, y = torch.randn(41, 128), torch.arange(41) % 2
    head = RidgeHead(128, random_features=64)
    head.update(z, y, held_out=torch.zeros(41, dtype=torch.bool))
    head.solve()
    again = z[:1] + 1e-6 * torch.randn(1, 128)  # as an encoder gives it in another batch
    head.remove(again, y[:1], held_out=torch.zeros(1, dtype=torch.bool))

    def nearest_trace():
        mean, covariance = head.input_moments()
        outside = torch.linalg.svd(z[1:].double()).Vh[40:]
        moments = outside @ (covariance + mean.outer(mean)) @ outside.T
        axes = torch.linalg.eigh(moments).eigenvectors[:, [0, -1]]
        return (F.normalize(z[:1].double() @ outside.T) @ axes).norm()

    assert nearest_trace() > 0.9
    head.solve()
    assert nearest_trace() < 0.5


def test_bad_changes_are_refused_and_change_nothing():
    head = fitted(Z[:100], LABELS[:100])
    before = copy.deepcopy(head.state_dict())
    for change, words in [
        (lambda: head.remove(Z[:200], LABELS[:200]), "fewer such rows"),
        (lambda: head.update(Z[:2], LABELS[:2], weights=torch.tensor([1, -1])), r"weights\[1\]"),
        (lambda: head.update(Z[:2], LABELS[:2], weights=torch.ones(3)), "each of the 2 rows"),
        (lambda: head.map_classes([0, 1]), "for each class"),
        (lambda: head.fade(0), "above 0"),
    ]:
        with pytest.raises(ValueError, match=words):
            change()
        assert_same(head.state_dict(), before)


@pytest.mark.parametrize("normalize", [True, False])
def test_it_knows_the_digits_that_it_has_learned(normalize):
    scale, is_low = 1 if normalize else 8, LABELS < 6
    head = fitted(Z[is_low] / scale, LABELS[is_low], normalize=normalize)
    logits, known = head.answer(QUERIES / scale)
    torch.testing.assert_close(logits, head(QUERIES / scale))
    assert roc_auc_score(Y[1200:] < 6, known) > 0.92


def test_the_threshold_gives_about_its_rate_of_false_alarms():
    centres, y = torch.randn(8, 32), torch.arange(8000) % 8
    z = centres[y] + torch.randn(8000, 32)
    assert fitted(z[:50], y[:50]).known_threshold(0.1) is None
    head = fitted(z[:4000], y[:4000])
    for rate in (0.05, 0.3):
        alarms = (head.answer(z[4000:])[1] < head.known_threshold(rate)).float().mean()
        assert alarms == pytest.approx(rate, rel=0.45)


def test_under_drift_the_penalty_has_a_lower_limit():
    """Rows without noise call for a close fit, which goes wild just beyond them."""
    z = torch.randn(3000, 3) / 2
    y = (z[:, 0] + (3 * z[:, 1]).sin() > 0).long()
    plain, drifting = (fitted(z, y, normalize=False, drifts=each) for each in (False, True))
    assert drifting.regularization > 10 * plain.regularization
    assert (drifting(z).argmax(dim=1) == y).float().mean() > 0.9
