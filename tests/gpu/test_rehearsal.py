"""`Rehearsal` and the memory, with the model on a device."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from camels_ext.memory import ReplayMemory, _pool
from camels_ext.rehearsal import Rehearsal
from support.states import through_a_file
from support.waits import never_waiting

pytestmark = [pytest.mark.native, pytest.mark.gpu]


def learn_three_tasks(device, memory_device, method, around_each_step):
    """Each step's loss and terms. The state is saved and restored in the middle of each task."""
    torch.manual_seed(0)
    encoder, head = nn.Linear(12, 16).to(device), nn.Linear(16, 6).to(device)
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], 0.05)

    def task_loss(z, y):
        return F.cross_entropy(rehearsal.with_margin(head(z), y), y)

    rehearsal = Rehearsal(encoder, task_loss, 12, method=method, replay_batch=6, seed=0)
    if memory_device is not None:
        rehearsal.to(memory_device)
    record = []
    for task in range(3):
        x, y = torch.randn(20, 12).to(device), (2 * task + torch.arange(20) % 2).to(device)
        for step in range(4):
            with around_each_step():
                z = encoder(x)
                loss = task_loss(z, y) + rehearsal.loss(z)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            record.append([value.item() for value in (loss.detach(), *rehearsal.terms.values())])
            if step == 1:
                rehearsal.load_state_dict(through_a_file(rehearsal.state_dict()))
        rehearsal.end_task([(x, y)])
    assert rehearsal.memory.contents().x.device.type == (memory_device or "cpu")
    return record


@pytest.mark.parametrize("memory", ["on the CPU", "on the device"])
@pytest.mark.parametrize("method", ["camels", "camels-plus"])
def test_steps_never_wait_and_follow_the_cpu(device, method, memory):
    memory_device = device.type if memory == "on the device" else None
    actual = learn_three_tasks(device, memory_device, method, lambda: never_waiting(device))
    expected = learn_three_tasks("cpu", None, method, contextlib.nullcontext)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("memory", ["on the CPU", "on the device"])
@pytest.mark.parametrize("method", ["derpp", "camels", "camels-plus"])
def test_observing_ragged_batches_never_waits(monkeypatch, device, method, memory):
    monkeypatch.setattr(_pool, "_STAGING_ROWS", 5)  # so that steps thin the pool out too

    class Encoder(nn.Linear):
        def forward(self, x):
            return super().forward(x.sum(dim=1))

    def learn(device, memory_device, around_each_step):
        torch.manual_seed(0)
        encoder, head = Encoder(3, 16).to(device), nn.Linear(16, 6).to(device)
        options = {"method": method, "head": head, "replay_batch": 3, "padding": 0}
        rehearsal = Rehearsal(encoder, F.cross_entropy, 4, **options).to(memory_device)
        losses = []
        for task in range(3):
            for length in (2, 4, 3):
                x, y = (
                    torch.randn(20, length, 3).to(device),
                    (task + torch.arange(20) % 2).to(device),
                )
                with around_each_step():
                    losses.append(rehearsal.observe(x, y))
                    losses[-1].backward()
            rehearsal.end_task()
        return [loss.item() for loss in losses]

    actual = learn(device, device if "device" in memory else "cpu", lambda: never_waiting(device))
    assert actual == pytest.approx(learn("cpu", "cpu", contextlib.nullcontext), rel=1e-3)


@pytest.mark.parametrize(
    ("balance", "draw", "labels_on_the_device"),
    [
        ("none", "uniform", True),
        ("none", "even", False),
        ("class", "bank", False),
        ("task-class", "even", False),
    ],
)
def test_adding_and_drawing_never_wait(device, balance, draw, labels_on_the_device):
    memory, on_cpu = (ReplayMemory(20, balance=balance, draw=draw, seed=0) for _ in range(2))
    for step in range(6):
        x, y, z = torch.randn(8, 3), torch.randint(3, (8,)), torch.randn(8, 4)
        offer = {"pixels": x.to(device)}, y.to(device) if labels_on_the_device else y, z.to(device)
        with never_waiting(device):
            memory.add(*offer, task=step // 2)
            drawn = memory.sample(5)
        on_cpu.add({"pixels": x}, y, z, task=step // 2)
        assert drawn.y.device.type == device.type
        torch.testing.assert_close(drawn, on_cpu.sample(5), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("memory", ["on the CPU", "on the device"])
def test_anchoring_tokens_never_waits_and_follows_the_cpu(device, memory):
    def anchored(device, memory_device, around_the_step):
        torch.manual_seed(0)
        model, ids = (
            nn.Embedding(30, 16, padding_idx=0).to(device),
            torch.randint(30, (6, 7)).tril(),
        )
        rehearsal = Rehearsal(model, None, 6, lambda_man=1.0, seed=0).to(memory_device)
        rehearsal.end_task([ids.to(device)])
        model.weight.data += torch.randn(30, 16).to(device)
        rehearsal.loss()  # the first call measures the stored tokens' spread
        with around_the_step():
            rehearsal.loss().backward()
        return model.weight.grad.cpu(), rehearsal.drift().embeddings

    memory_device = device if memory == "on the device" else "cpu"
    actual = anchored(device, memory_device, lambda: never_waiting(device))
    expected = anchored("cpu", "cpu", contextlib.nullcontext)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
