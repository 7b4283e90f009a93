"""The programs that the user docs of 6cff754 show, as they show them.

These stay as they are when the docs change. Other tests run the integrations, and today's docs.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camels_train
from camels_ext import losses
from camels_ext.head import RidgeHead
from camels_ext.memory import ReplayMemory
from camels_ext.rehearsal import Rehearsal
from camels_ext.transfer import to_device
from support.releases import command

pytestmark = pytest.mark.filterwarnings("ignore:.*not learned, and read as empty")

ENTRY = {"stage", "data", "rows", "new_classes", "measure", "seconds", "regularization"}
ENTRY |= {"ahead", "held_out", "test", "earlier", "encoder_moved", "adapted_share"}
BERT = "runs/text/model-1/backbone"


@pytest.fixture
def release(unpack):
    """For its data and its encoders."""
    return unpack("6cff754", "fitted")


@pytest.fixture
def tasks():
    x, y = torch.randn(600, 20), torch.arange(600) % 6
    x[torch.arange(600), y] += 5
    return [(x[y // 2 == task], y[y // 2 == task]) for task in range(3)]


def test_the_commands_of_fit(release):
    command("fit runs/shop --data table-first.csv --random-features 16")
    command("learn runs/shop --data table-second.csv")
    assert "never seen: fir (4)" in command("evaluate runs/shop table-test.csv")
    command("predict runs/shop table-test.csv --top-k 3 --out labels.csv --embeddings z.npy")
    columns = ["input", "label", "confidence", "label_2", "confidence_2", "label_3", "confidence_3"]
    assert list(pd.read_csv("labels.csv")) == [*columns, "known"]
    np.testing.assert_allclose(np.linalg.norm(np.load("z.npy"), axis=1), np.ones(20), rtol=1e-5)
    command("predict runs/number trips-test.csv --stage 1 --out values.csv")
    assert list(pd.read_csv("values.csv")) == ["input", "value"]


def test_fit_from_python_on_data_frames(release):
    first, second, test = (pd.read_csv(f"table-{part}.csv") for part in ("first", "second", "test"))
    notes = []
    entry = camels_train.fit("runs/shop", first, random_features=16, on_note=notes.append)
    assert entry.keys() >= ENTRY
    assert (entry.folder, entry.model.classes) == (Path("runs/shop"), ["ash", "birch", "cedar"])
    assert notes
    entry = camels_train.learn("runs/shop", (second.drop(columns="label"), second["label"]))
    assert (entry["stage"], entry["new_classes"], entry["ahead"]["rows"]) == (2, ["elm"], 80)
    model = camels_train.load("runs/shop", device="cpu")
    labels, confidence, embeddings = model.predict(test)
    ranking = model.top_k(test, 2)
    assert [row[0] for row in ranking.labels] == labels == entry.model.predict(test).labels
    torch.testing.assert_close(ranking.confidence[:, 0], confidence)
    torch.testing.assert_close(embeddings.norm(dim=1), torch.ones(20))
    scores = camels_train.evaluate("runs/shop", test)
    assert scores.keys() >= {"scores", "forgetting", "classes", "groups", "never_seen"}
    assert scores["never_seen"] == {"fir": 4}


def test_fit_from_python_on_tensors_a_dataset_and_a_number(tasks, tmp_path):
    (x, y), run = tasks[0], tmp_path / "run"
    entry = camels_train.fit(run, (x, y), test=(x[:50], y[:50]), random_features=16)
    assert entry["test"] == {"rows": 50, "score": 1.0}
    camels_train.learn(run, torch.utils.data.TensorDataset(*tasks[1]))
    assert camels_train.load(run).classes == ["0", "1", "2", "3"]
    with pytest.raises(ValueError, match="overwrite"):
        camels_train.fit(run, (x, y))
    camels_train.fit(run, (x, 3 * x[:, 5]), target="regression", random_features=16, overwrite=True)
    values, _ = camels_train.load(run).predict(x.numpy())
    assert (values - 3 * x[:, 5]).abs().mean() < 0.1


@pytest.mark.parametrize(
    "name", ["embeddings", pytest.param("hub", marks=pytest.mark.integrations)]
)
def test_the_network_has_an_encoder_and_a_head(release, name):
    network = camels_train.load(f"runs/{name}").network
    assert isinstance(network, nn.Module)
    assert isinstance(network.encoder, nn.Module)
    assert isinstance(network.head, RidgeHead)


@pytest.mark.integrations
def test_fit_from_python_on_texts(release):
    small = {"backbone": BERT, "random_features": 16}
    camels_train.fit("runs/intents", (["red0 red1?", "blue2"], ["card", "rate"]), **small)
    camels_train.learn("runs/intents", (["grey3 green4"], ["phone"]))
    labels, confidence, embeddings = camels_train.load("runs/intents").predict(["red0 red1?"])
    assert (labels, confidence.shape, embeddings.shape) == (["card"], (1,), (1, 32))
    Path("lines.txt").write_text("blue2\nred0 red1?\n")
    command("predict runs/intents lines.txt --out labels.csv")
    assert pd.read_csv("labels.csv")["label"].tolist() == ["rate", "card"]


def test_the_commands_of_train(release):
    command("train --data table-first.csv --out runs/own --epochs 1")
    command("learn runs/own --data table-second.csv --epochs 1")
    command("predict runs/own table-test.csv --out labels.csv")
    labels, _, _ = camels_train.load("runs/own").predict("table-test.csv")
    assert labels == pd.read_csv("labels.csv")["label"].tolist()
    assert re.search(r"camels .*\d\.\d", camels_train.table("runs/own"))


class StayClose(camels_train.Method):
    class Options(camels_train.Method.Options):
        strength: float = camels_train.option(0.1, "The penalty's weight.", at_least=0)

    saved = ("anchor",)

    def setup(self):
        self.anchor = {}

    def losses(self, batch):
        weights = self.model.trainable()
        loss = self.task_loss(batch.x, batch.y, batch.task)
        for name, old in self.anchor.items():
            now = weights[name][: len(old)]
            loss = loss + self.options.strength * (now - old).square().sum()
        return {"loss": loss}

    def end_task(self, samples, task):
        self.anchor = {name: w.detach().clone() for name, w in self.model.trainable().items()}


def test_train_from_python_with_a_model_and_a_method_of_ones_own(tasks, tmp_path):
    encoder = nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 64))
    results = camels_train.train(tasks, model=encoder, method="camels-plus", buffer=60, epochs=20)
    assert results["average_accuracy"] > 0.9
    assert results.model.predict(tasks[0][0][:3]).labels == ["0", "1", "0"]
    own = {"model": encoder, "method": StayClose}
    camels_train.train(tasks[:2], strength=0.5, epochs=2, out=tmp_path, **own)
    results = camels_train.learn(tmp_path, tasks[2:], epochs=2, **own)
    assert results["config"]["options"] == {"strength": 0.5}
    assert len(camels_train.load(tmp_path, model=encoder).classes) == 6


@pytest.mark.parametrize("has_own_forward_pass", [False, True])
def test_a_loop_with_rehearsal_keeps_its_first_task(tasks, has_own_forward_pass):
    encoder, head = model = nn.Sequential(nn.Linear(20, 64), nn.Linear(64, 6))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    rehearsal = Rehearsal(encoder, F.cross_entropy, capacity=600, head=head, method="camels-plus")
    for task in tasks:
        for x, y in [task] * 20:
            x, y = to_device(x, "cpu"), to_device(y, "cpu")
            if has_own_forward_pass:
                z = encoder(x)
                rehearsal.collect(x, y)
                loss = F.cross_entropy(rehearsal.with_margin(head(z), y), y) + rehearsal.loss(z)
            else:
                loss = rehearsal.observe(x, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        rehearsal.end_task()
    x, y = tasks[0]
    assert (model(x).argmax(dim=1) == y).float().mean() > 0.9


def test_anchoring_with_no_labels(tasks):
    encoder = nn.Linear(20, 16)
    rehearsal = Rehearsal(encoder, None, capacity=500)
    rehearsal.end_task([tasks[0][0]])
    assert rehearsal.drift().embeddings == pytest.approx(0, abs=1e-6)
    encoder.reset_parameters()
    drift = rehearsal.drift()
    assert min(rehearsal.loss(), drift.embeddings, drift.cosines, drift.neighbours) > 0.01


def test_the_memory_and_the_losses(tasks):
    encoder, memory = nn.Linear(20, 64), ReplayMemory(capacity=600, seed=0)
    memory.add(*tasks[0], z_ref=encoder.eval(), task=0)
    x_old, y_old, z_ref, task_ids = memory.sample(48)
    assert set(y_old.tolist()) == {0, 1}
    assert losses.manifold_loss(encoder(x_old), z_ref, task_ids) < 1e-6
    basis = losses.subspace_basis(memory.contents()[2], energy=0.9)
    outside = torch.randn(48, 64)
    assert losses.projection_loss(z_ref, basis) > losses.projection_loss(outside, basis)


def test_the_head():
    head, centres = RidgeHead(in_features=32, random_features=512), torch.randn(6, 32)
    for task in range(3):
        y = 2 * task + torch.arange(200) % 2
        head.update(centres[y] + torch.randn(200, 32), y)
        head.solve()
    assert head(centres).softmax(dim=1).argmax(dim=1).tolist() == list(range(6))
