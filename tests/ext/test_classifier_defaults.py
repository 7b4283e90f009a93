"""What camels-plus does for a classifier: classes still to come, and the stored logits' weight."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from camels_ext.rehearsal import Rehearsal


def task(first, count=16):
    y = first + torch.arange(count) % 2
    return torch.randn(count, 6) + 3 * F.one_hot(y, 6), y


def on_logits(task_loss=F.cross_entropy, **options):
    """Its inputs are its logits, and it has stored the classes 0 and 1."""
    torch.manual_seed(0)
    options = {"method": "camels-plus", "head": nn.Identity()} | options
    rehearsal = Rehearsal(nn.Identity(), task_loss, 16, **options)
    rehearsal.end_task([task(0)])
    return rehearsal


def trained_classes(rehearsal, y, unseen=-1.0):
    logits = torch.tensor([[0.0, 0, 0, 0, unseen, unseen]], requires_grad=True)
    rehearsal.observe(logits, torch.tensor([y])).backward()
    return logits.grad[0].nonzero()[:, 0].tolist()


@pytest.mark.parametrize("has_head", [True, False])
def test_adam_does_not_push_down_classes_that_have_not_come_and_yet_they_lose(has_head):
    def task_loss(z, y):
        return F.cross_entropy(z if has_head else rehearsal.with_margin(head(z), y), y)

    torch.manual_seed(0)
    encoder, head = nn.Sequential(nn.Linear(6, 16), nn.ReLU()), nn.Linear(16, 6)
    rehearsal = Rehearsal(
        encoder, task_loss, 10, method="camels-plus", head=head if has_head else None
    )
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 0.01)
    head.bias.data[2:] += 1  # so that at first they are predicted
    before = head.weight.detach().clone()
    for _ in range(40):
        optimizer.zero_grad()
        rehearsal.observe(*task(0)).backward()
        optimizer.step()
    assert torch.equal(head.weight[2:], before[2:])
    x, y = task(0, 200)
    predicted = head(encoder(x)).argmax(dim=1)
    assert (predicted > 1).float().mean() < 0.03
    assert (predicted == y).float().mean() > 0.9


def test_a_class_counts_from_its_first_sample_on_and_after_loading():
    rehearsal = on_logits()
    assert trained_classes(rehearsal, 2) == [0, 1, 2]
    assert trained_classes(rehearsal, 3) == [0, 1, 2, 3]
    loaded = on_logits()
    loaded.load_state_dict(rehearsal.state_dict())
    assert trained_classes(loaded, 2) == [0, 1, 2, 3]
    assert trained_classes(loaded, 2, unseen=5.0) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "options", [{"margin": 0.0}, {"balance": "task"}, {"method": "er", "margin": 0.55}]
)
def test_no_class_is_skipped_without_the_margin_of_camels_plus(options):
    assert trained_classes(on_logits(**options), 2) == list(range(6))


def test_no_class_is_skipped_where_the_loop_never_tells_its_labels():
    head = nn.Linear(6, 6)
    on_logits(head=head, lambda_logits=0.0).loss().backward()
    assert head.bias.grad.all()


def test_label_smoothing_does_not_drag_the_seen_classes_below_the_others():
    logits, y = torch.tensor([[2.0, 1, 0, -1, -1, -1]], requires_grad=True), torch.tensor([2])
    loss = F.cross_entropy(on_logits().with_margin(logits, y), y, label_smoothing=0.1)
    loss.backward()
    assert loss < 3
    assert logits.grad.sum().item() == pytest.approx(0, abs=1e-6)


def test_a_batch_whose_labels_are_all_ignored_has_finite_gradients():
    logits = torch.zeros(2, 3, requires_grad=True)
    rehearsal = Rehearsal(nn.Identity(), F.cross_entropy, 4, method="camels-plus")
    rehearsal.with_margin(logits, torch.tensor([-100, -100])).sum().backward()
    assert logits.grad.isfinite().all()


def weight_of_logits(rehearsal, x, y):
    loss, terms = rehearsal.observe(x, y), rehearsal.terms
    task_loss = terms["current"] + terms["replay"]
    return ((loss - task_loss) / terms["logits"]).item(), task_loss.item(), terms["logits"].item()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("sharpness", [0.1, 5.0])
def test_a_classifiers_logits_are_held_as_firmly_at_a_low_loss_as_at_a_high_one(
    sharpness, smoothing
):
    factor = torch.ones(())
    task_loss = nn.CrossEntropyLoss(label_smoothing=smoothing)
    rehearsal = on_logits(task_loss, head=lambda z: factor * z, lambda_anchor=0.0)
    factor *= sharpness
    assert weight_of_logits(rehearsal, *task(2))[0] == pytest.approx(0.1, rel=1e-4)


def test_a_regressions_outputs_are_held_by_a_share_of_its_loss():
    torch.manual_seed(0)
    head, x, y = nn.Linear(6, 2), torch.randn(8, 6), torch.randn(8, 2)
    options = {"method": "camels-plus", "head": head, "lambda_anchor": 0.0}
    rehearsal = Rehearsal(nn.Identity(), F.mse_loss, 8, **options)
    rehearsal.end_task([(x, y)])
    head.bias.data += 2
    weight, task_loss, error = weight_of_logits(rehearsal, x, y)
    assert weight == pytest.approx(0.2 * task_loss / (error + 1), rel=1e-4)
