"""What each rank runs for test_two_ranks.py. It saves its findings in the given folder."""

import copy
import gc
import sys
import weakref
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import camels_train
import distributed as example
from camels_ext.head import RidgeHead
from camels_ext.rehearsal import Rehearsal
from camels_train.distributed import joined
from camels_train.experiments.engine.trainer import Trainer

# The digits have 1,348 training rows, so the last batch has one, and a rank is left with none.
SHARED = {"tasks": 2, "epochs": 3, "batch_size": 449, "hidden_dim": 32}
RUNS = {
    "camels": SHARED,
    "camels-plus": SHARED | {"method": "camels-plus", "scenario": "split", "buffer": 50},
    # Medoids can tie, and then rounding decides. Without them, the weights can be compared.
    "margins": SHARED
    | {"method": "camels-plus", "scenario": "split", "buffer": 50, "memory_select": "random"},
    "agem": SHARED | {"method": "agem"},
    "own model": SHARED | {"method": "gem", "model": lambda: own_model()},
    "undisturbed": {"tasks": 2, "epochs": 5, "augment": "crop-flip"},
    "joint": SHARED | {"method": "joint"},
    "derpp": SHARED
    | {"method": "derpp", "model": "dla", "width": 2, "epochs": 1, "augment": "crop-flip"},
}


def train(rank, folder):
    states, run = {}, Trainer.run

    def run_and_keep_state(trainer, *rest):
        run(trainer, *rest)
        states[name] = trainer.model.state_dict(), trainer.method.state_dict()

    with mock.patch.object(Trainer, "run", run_and_keep_state):
        for name, settings in RUNS.items():
            camels_train.train(out=folder / name / name if rank else folder / name, **settings)
    return states


def own_model():
    """With dropout, a weight that is never used, and batches that leave a rank one row or none."""
    layers = nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 64)
    encoder = nn.Sequential(*layers)
    encoder.register_parameter("idle", nn.Parameter(torch.ones(1)))
    return encoder


def uneven_loop(rank):
    torch.manual_seed(rank)
    parallel = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16))
    )
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1)
    rehearsal = Rehearsal(
        parallel, F.cross_entropy, capacity=24, replay_batch=4, method="camels-plus"
    )
    for sizes in [(30, 10), (10, 30), (20, 0)]:
        y = torch.full((sizes[rank],), rank)
        batches = [(torch.randn(len(part), 4), part) for part in y.split(10) if len(part)]
        with parallel.join():
            for x, y in batches:
                z = parallel(x)
                optimizer.zero_grad()
                (F.cross_entropy(z, y) + rehearsal.loss(z)).backward()
                optimizer.step()
        rehearsal.end_task(batches)
    state = copy.deepcopy(rehearsal.state_dict())
    rehearsal.loss(torch.ones(2, 16))

    try:
        rehearsal.end_task([(torch.ones(2, 4), torch.ones(2 + rank).long())])
    except (ValueError, RuntimeError) as error:
        failure = str(error)

    same_data = Rehearsal(nn.Identity(), F.cross_entropy, capacity=24)
    same_data.end_task([torch.eye(5)])
    return {
        "weights": [weight.detach() for weight in parallel.parameters()],
        "state": state,
        "failure": failure,
        "replay loss": rehearsal.terms["replay"],
        "kept of the same five": len(same_data.memory),
    }


def closed_form(rank, shares):
    """``shares`` has each stage's classes for each rank. The encoder moves after the first."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(1200) % 4
    z = torch.eye(8)[y] + 0.5 * torch.randn(1200, 8, generator=generator)
    head = RidgeHead(8, random_features=32)
    for stage, classes in enumerate(shares):
        own = torch.isin(y, torch.tensor(classes[rank], dtype=torch.int64))
        if stage == 1:
            head.carry(z[own], z[own].roll(1, 1))
        if own.any():
            head.update(z[own].roll(min(stage, 1), 1), y[own])
        head.solve()
    return head(z.roll(1, 1))


if __name__ == "__main__":
    with joined() as ranks:
        out, group = Path(sys.argv[1]), weakref.ref(torch.distributed.group.WORLD)
        found = {
            "trainer": train(ranks.rank, out),
            "loop": uneven_loop(ranks.rank),
            "head": closed_form(ranks.rank, [([0], []), ([1], [2, 3]), ([], [])]),
            "example": example.main(epochs=4),
        }
        gc.collect()  # DistributedDataParallel holds the group
    torch.save(found | {"group is freed": group() is None}, out / f"rank{ranks.rank}.pt")
