"""The states of `RidgeHead` and `Rehearsal` that 6cff754 stored."""

import torch
from torch import nn
from torch.nn import functional as F

from camels_ext.head import RidgeHead
from camels_ext.rehearsal import Rehearsal

# "waiting" has rows that came after its last `solve`.
HEADS = {
    "solved": {},
    "waiting": {},
    "carried": {},
    "numbers": {"target": "numbers", "normalize": False},
}
# Each is stored within its second task, so it has both a memory and a pool.
REHEARSALS = ["camels", "camels-plus", "er", "derpp"]
_STEPS_OF_A_TASK, _STEPS_DONE = 3, 5


def _task(number):
    """Inputs and their classes, of which each of the three tasks has two."""
    x, y = torch.load("rows.pt", weights_only=True)
    return x[y // 2 == number], y[y // 2 == number]


def _update(head, name, task):
    x, y = _task(task)
    head.update(x, x[:, 0] * x[:, 1] + y if name == "numbers" else y)


def _first_head(name):
    head = RidgeHead(8, random_features=16, **HEADS[name])
    _update(head, name, task=0)
    head.solve()
    if name == "carried":
        x = _task(0)[0]
        head.carry(x, x + 0.3 * x.roll(1, dims=1))
    _update(head, name, task=1)
    if name != "waiting":
        head.solve()
    return head


def open_head(name, with_sums=True):
    head = RidgeHead(8, random_features=16, seed=5, **HEADS[name])  # the state overrides the seed
    state = torch.load(f"head-{name}.pt", weights_only=True)
    head.load_state_dict({k: v for k, v in state.items() if with_sums or not k.startswith("sums.")})
    return head


def answers(head):
    return head(torch.load("rows.pt", weights_only=True)[0][:12]).tolist()


def learn_on(name):
    head = open_head(name)
    _update(head, name, task=2)
    head.solve()
    return {"answers": answers(head), "regularization": head.regularization}


def _rehearse(method, steps, state=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 6))
    encoder, head = model
    rehearsal = Rehearsal(
        encoder, F.cross_entropy, 12, head=head, method=method, replay_batch=4, seed=0
    )
    if state is not None:
        model.load_state_dict(state["model"])
        rehearsal.load_state_dict(state["rehearsal"])
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for step in steps:
        task, batch = divmod(step, _STEPS_OF_A_TASK)
        x, y = _task(task)
        loss = rehearsal.observe(x.split(16)[batch], y.split(16)[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if batch == _STEPS_OF_A_TASK - 1:
            rehearsal.end_task()
    return losses, model, rehearsal


def rehearse_on(method):
    """To the end of the third task."""
    state = torch.load(f"rehearsal-{method}.pt", weights_only=True)
    losses, _, rehearsal = _rehearse(method, range(_STEPS_DONE, 3 * _STEPS_OF_A_TASK), state)
    classes = rehearsal.memory.contents()[1].sort().values.tolist()
    return {"losses": losses, "tasks_done": rehearsal.tasks_done, "stored_classes": classes}


def store():
    torch.manual_seed(0)
    y = torch.arange(360) % 6
    torch.save((torch.randn(6, 8)[y] + torch.randn(360, 8), y), "rows.pt")
    for name in HEADS:
        torch.save(_first_head(name).state_dict(), f"head-{name}.pt")
    for method in REHEARSALS:
        _, model, rehearsal = _rehearse(method, range(_STEPS_DONE))
        state = {"model": model.state_dict(), "rehearsal": rehearsal.state_dict()}
        torch.save(state, f"rehearsal-{method}.pt")


def carry_on():
    return {
        "answers": {name: answers(open_head(name)) for name in HEADS},
        "learned": {name: learn_on(name) for name in HEADS},
        "rehearsed": {method: rehearse_on(method) for method in REHEARSALS},
    }
