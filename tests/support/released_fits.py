"""The runs of `camels fit` that 6cff754 stored. Each has two stages."""

import json
import shutil
from typing import NamedTuple

import camels_train
from support import released_inputs
from support.releases import command


class Run(NamedTuple):
    data: str  # with {} for the part
    flags: str = ""


_ADAPT = "--adapt --buffer 120"
RUNS = {
    "table": Run("table-{}.csv"),
    "number": Run("trips-{}.csv", "--label-column fare"),
    "columns": Run("columns-{}.npz", "--class-weights equal --seed 3"),
    "embeddings": Run("embeddings-{}.npz"),
    "text": Run("text-{}.csv", "--backbone ./bert"),
    "prompted": Run("text-{}.csv", "--backbone ./prompted"),
    "timm": Run("photos-{}", "--backbone ./resnet"),
    "hub": Run("photos-{}", "--backbone ./dinov2"),
    "resized": Run("photos-{}", "--backbone ./dinov2 --image-size 24"),
    "pixels": Run("pixels-{}.npz", "--backbone ./resnet"),
    "adapted-text": Run("text-{}.csv", f"--backbone ./bert {_ADAPT} --epochs 10 --lr 0.01"),
    "adapted-timm": Run(
        "pixels-{}.npz", f"--backbone ./resnet {_ADAPT} --epochs 10 --lambda-anchor 1"
    ),
    "adapted-hub": Run("photos-{}", f"--backbone ./dinov2 {_ADAPT}"),
}
ADAPTED = [name for name, run in RUNS.items() if "--adapt" in run.flags]
EXPORTED = ["table", "prompted", "hub"]


def data(name, part):
    return RUNS[name].data.format(part)


def answers(name, stage=None):
    model = camels_train.load(f"runs/{name}", stage=stage)
    found = model.predict(data(name, "test"))
    common = {"classes": model.classes, "embeddings": found.embeddings[:, :8].tolist()}
    if name == "number":
        return common | {"values": found.values.tolist()}
    return common | {"labels": found.labels, "confidence": found.confidence.tolist()}


def evaluation(name):
    return camels_train.evaluate(f"runs/{name}", data(name, "test"))


def learn_on(name, part):
    """Gives the stage's entry, without what differs from call to call."""
    entry = camels_train.learn(f"runs/{name}", data(name, part))
    return {key: value for key, value in entry.items() if key not in ("id", "digest", "seconds")}


def export(name):
    """Gives the file's metadata."""
    import onnx

    path = camels_train.export(f"runs/{name}")
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def store():
    released_inputs.write_data()
    encoders = released_inputs.save_encoders()
    for name, run in RUNS.items():
        command(f"fit runs/{name} --data {data(name, 'first')} --random-features 16 {run.flags}")
        command(f"learn runs/{name} --data {data(name, 'second')}")
    command(f"evaluate runs/table {data('table', 'test')}")
    for folder in encoders:  # each run has its own copy
        shutil.rmtree(folder)


def carry_on():
    found = {name: {} for name in RUNS}
    for name, own in found.items():
        own["stages"] = [answers(name, stage) for stage in (1, 2)]
        own["evaluation"] = evaluation(name)
        if name in EXPORTED:
            own["export"] = export(name)
        own["third"] = {"entry": learn_on(name, "third"), "answers": answers(name)}
        if name in ADAPTED:
            own["large"] = learn_on(name, "large")
    return found
