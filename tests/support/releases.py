"""The runs of `camels train` and the states of `Rehearsal` that 16cd2cc stored.

tests/released/record.py runs this and the `released_*` modules on a release's own code, and the
tests run them on today's. So they use public names and the command alone.
"""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from click.testing import CliRunner
from torch import nn
from torch.nn import functional as F

import camels_train
from camels_ext.rehearsal import Rehearsal
from camels_train.cli import camels

SMALL = "--tasks 3 --epochs 2 --batch-size 8 --hidden-dim 8 --latent-dim 8"
REPLAY = "--buffer 18 --replay-batch 6"
# Each is stored as it was in the middle of its second task.
HALF_FINISHED = {
    **{
        name: f"--method {name} {REPLAY}"
        for name in ("camels", "er", "er-ace", "ana", "amal", "agem")
    },
    # Medoids can tie, and then a processor's rounding decides what is stored.
    "camels-plus": f"--method camels-plus {REPLAY} --memory-select random",
    **{name: f"--method {name}" for name in ("sgd", "joint", "mas")},
    "derpp": f"--method derpp {REPLAY} --set alpha=0.3 --old-class-margin 0.7",
    "gem": "--method gem --buffer 18",
    "ewc": "--method ewc --set samples=10.5",
    "ogd": "--method ogd --set directions=3",
    "stream": f"--stream --scenario permuted {REPLAY}",
    "task-ids": f"--protocol task --augment crop-flip --optimizer sgd --momentum 0.5 {REPLAY}",
}
FINISHED = {
    "camels-plus": f"--data first.npz --method camels-plus {REPLAY}",
    "derpp": f"--data first.npz --method derpp --model plain-mlp {REPLAY}",
    "prototype": f"--data first.npz --classifier prototype {REPLAY}",
    "table": f"--data first.csv --label-column kind {REPLAY}",
}
# The method and the steps done: at a task's end, and within the next.
REHEARSALS = ["camels-4", "camels-6", "camels-plus-4", "camels-plus-6"]
_CONVOLUTIONAL = "--data first.npz --model dla --width 1 --method sgd --tasks 1 --epochs 1"


def command(line):
    result = CliRunner().invoke(camels, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def results(run):
    return json.loads(Path(run, "results.json").read_text())


def predictions(run):
    data = "first.csv" if str(run).endswith("table") else "first.npz"
    labels, confidence, embeddings = camels_train.load(run).predict(data)
    return {
        "labels": labels[::9],
        "confidence": confidence[::9].tolist(),
        "embeddings": embeddings[::9, :8].tolist(),
    }


def learn_on(name):
    data = "second.csv" if name == "table" else "second.npz"
    command(f"learn finished/{name} --data {data} --epochs 2")
    return results(f"finished/{name}/stage-2")


def rehearse(method, steps, state=None, **options):
    """A user's loop over tasks of four steps each. Gives its losses and its last state."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 12), nn.Linear(12, 6))
    encoder, head = model

    def task_loss(z, y):
        return F.cross_entropy(rehearsal.with_margin(head(z), y), y)

    rehearsal = Rehearsal(encoder, task_loss, 10, method=method, replay_batch=4, seed=0, **options)
    if state is not None:
        model.load_state_dict(state["model"])
        rehearsal.load_state_dict(state["rehearsal"])
    optimizer, arrays = torch.optim.SGD(model.parameters(), 0.1), np.load("first.npz")
    x, y = torch.tensor(arrays["x_train"]).flatten(1) / 255, torch.tensor(arrays["y_train"])
    losses = []
    for step in steps:
        own = y // 2 == step // 4
        z = encoder(x[own])
        loss = task_loss(z, y[own]) + rehearsal.loss(z)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 4 == 3:
            rehearsal.end_task([(x[own], y[own])])
    return losses, {"model": model.state_dict(), "rehearsal": rehearsal.state_dict()}


def rehearse_on(name, **options):
    method, _, done = name.rpartition("-")
    state = torch.load(f"{name}.pt", weights_only=True)
    return rehearse(method, range(int(done), 8), state, **options)[0]  # to the task's end


def _write_arrays(name, classes):
    patterns = np.random.default_rng(0).integers(200, size=(10, 8, 8))
    y = np.repeat(classes, 12)
    x = (patterns[y] + np.random.default_rng(1).integers(50, size=(len(y), 8, 8))).astype("u1")
    np.savez(f"{name}.npz", x_train=x, y_train=y, x_test=x[::3], y_test=y[::3])
    rows = (f"{a},{b},{c},sort {kind}\n" for (a, b, c), kind in zip(x[:, 0, :3], y, strict=True))
    Path(f"{name}.csv").write_text("a,b,c,kind\n" + "".join(rows))


def write_data():
    for name, classes in {"first": range(6), "second": [5, 6, 7], "third": [8, 9]}.items():
        _write_arrays(name, classes)


def interrupted(line, epochs):
    replace, written = Path.replace, []

    def replace_and_stop_in_time(source, target):
        replace(source, target)
        written.append(Path(target).name)
        if written.count("checkpoint.pt") > epochs:  # the first is from before any training
            raise KeyboardInterrupt

    with mock.patch.object(Path, "replace", replace_and_stop_in_time):
        assert CliRunner().invoke(camels, line.split()).exit_code == 130


def store():
    """Fills the working folder with what users could have stored."""
    write_data()
    for name, flags in HALF_FINISHED.items():
        interrupted(f"train --data first.npz {SMALL} {flags} --out half/{name}", epochs=3)
    for name, flags in FINISHED.items():
        command(f"train {SMALL} {flags} --out finished/{name}")
    command(f"train {_CONVOLUTIONAL} --out finished/dla")
    command(f"train {SMALL} {FINISHED['camels-plus']} --out staged")
    command("learn staged --data second.npz --epochs 2")
    interrupted("learn staged --data third.npz --epochs 2", epochs=1)
    for name in REHEARSALS:
        method, _, done = name.rpartition("-")
        torch.save(rehearse(method, range(int(done)))[1], f"{name}.pt")


def carry_on():
    """What the code then makes of a stored folder, which this changes."""
    found = {"predictions": {}, "resumed": {}}
    for run in [*sorted(Path("finished").iterdir()), Path("staged")]:
        found["predictions"][run.as_posix()] = predictions(run)
    for name in HALF_FINISHED:
        command(f"train --out half/{name} --resume")
        found["resumed"][name] = results(f"half/{name}")
    command("learn staged --resume")
    found["stage"] = results("staged/stage-3")
    found["learned"] = {name: learn_on(name) for name in FINISHED}
    found["rehearsed"] = {name: rehearse_on(name) for name in REHEARSALS}
    return found
