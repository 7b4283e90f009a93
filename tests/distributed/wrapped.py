"""`Rehearsal` under DDP and FSDP, as each rank runs it for test_two_ranks.py."""

import os
import sys

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from camels_ext.rehearsal import Rehearsal


class SeveralHeads(nn.Module):
    """A step's own rows use one head, and only replay uses the earlier ones."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16))
        self.heads = nn.ModuleList(nn.Linear(16, 2) for _ in range(3))

    def task_loss(self, z, y, tasks):
        own = ((tasks == task, self.heads[task]) for task in tasks.unique().tolist())
        return sum(F.cross_entropy(head(z[rows]), y[rows]) for rows, head in own)

    def forward(self, x, y, tasks, observe=None):
        if observe is not None:
            return observe(x, y)
        z = self.encoder(x)
        return z, self.task_loss(z, y, tasks)


def learn(rank, model, rehearsal, step, by_hand=False):
    """Two tasks. ``by_hand`` averages the ranks' gradients, as a wrapper should."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    generator = torch.Generator().manual_seed(rank)
    for task in range(2):
        for _ in range(3):
            x, y = torch.randn(6, 4, generator=generator), torch.arange(6) % 2
            optimizer.zero_grad()
            step(x, y, torch.full((6,), task)).backward()
            for weight in model.parameters() if by_hand else ():
                if weight.grad is not None:
                    torch.distributed.all_reduce(weight.grad.div_(2))
            optimizer.step()
        rehearsal.end_task()
    weights = [w.full_tensor() if isinstance(w, DTensor) else w for w in model.parameters()]
    return [weight.detach() for weight in weights], tuple(rehearsal.memory.contents())


def with_unused_heads(rank, call, is_wrapped):
    torch.manual_seed(0)
    model = SeveralHeads()
    rehearsal = Rehearsal(model.encoder, model.task_loss, 8, replay_batch=4)
    if is_wrapped:
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def step(x, y, tasks):
        if call == "observe":
            return model(x, y, tasks, rehearsal.observe)
        rehearsal.collect(x, y)
        z, loss = model(x, y, tasks)
        return loss + rehearsal.loss(z)

    return learn(rank, model, rehearsal, step, by_hand=not is_wrapped)


def with_wrapped_parts(rank, call, wrapper):
    torch.manual_seed(0)
    encoder, head = SeveralHeads().encoder, nn.Linear(16, 2)
    if wrapper == "FSDP":
        for part in (encoder[0], encoder, head):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    if wrapper == "DDP":
        encoder.register_parameter("idle", nn.Parameter(torch.ones(1)))
        encoder = nn.parallel.DistributedDataParallel(encoder, find_unused_parameters=True)
        head = nn.parallel.DistributedDataParallel(head)
    rehearsal = Rehearsal(encoder, F.cross_entropy, 8, head=head, method="derpp", replay_batch=4)

    def step(x, y, _):
        if call == "observe":
            return rehearsal.observe(x, y)
        rehearsal.collect(x, y)
        z = encoder(x)
        return F.cross_entropy(head(z), y) + rehearsal.loss(z)

    weights, stored = learn(rank, nn.Sequential(encoder, head), rehearsal, step, wrapper is None)
    assert wrapper != "FSDP" or all(isinstance(w, DTensor) for w in encoder.parameters())
    return weights[-6:], stored


def margins_of_forty_samples(rank, is_shared):
    torch.manual_seed(0)
    x, y = torch.randn(40, 4), torch.arange(40) % 2
    own = slice(None) if is_shared else slice(20 * rank, 20 * rank + 20)
    rehearsal = Rehearsal(nn.Identity(), F.cross_entropy, 8)
    rehearsal.end_task([(x[own], y[own])])
    return -rehearsal.with_margin(torch.zeros(1, 2), torch.tensor([2]), strength=1.0)[0]


def findings(rank):
    found = {"margins": [margins_of_forty_samples(rank, is_shared) for is_shared in (False, True)]}
    for call in ("observe", "loss"):
        found["unused heads", call] = [with_unused_heads(rank, call, own) for own in (True, False)]
        by_hand = with_wrapped_parts(rank, call, None)
        for wrapper in ("DDP", "FSDP"):
            found[wrapper, call] = with_wrapped_parts(rank, call, wrapper), by_hand
    return found


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    torch.save(findings(rank), f"{sys.argv[1]}/rank{rank}.pt")
    torch.distributed.barrier()
    os._exit(0)  # FSDP's caches keep the group alive, whose threads could abort a normal exit
