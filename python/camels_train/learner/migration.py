"""Converts what an earlier release, or an earlier version of a library, stored in a run."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from camels_ext.head import RidgeHead
from camels_train.data import InputFormat
from camels_train.data.inputs import MOST_DEVIATIONS
from camels_train.data.source import Part
from camels_train.data.targets import Target
from camels_train.learner.columns import version_1
from camels_train.learner.histogram import Histogram
from camels_train.learner.seen import Seen
from camels_train.store.manifest import Manifest

_MOST_BY_CHANCE, _ROWS_IN_DIGEST = 3, 256


def stage_from_version_1(
    stage: dict[str, Any], manifest: Manifest, backbone: Path
) -> dict[str, Any]:
    """Its sums are of embeddings that had our own preprocessing, so the run must keep that."""
    scale = stage["inputs"]["target"]
    target = {"kind": "numbers" if scale else "classes", "names": stage["classes"]}
    if scale:
        target |= {"centre": scale[0], "spread": scale[1]}
    encoder: dict[str, Any] = {}
    if manifest["modality"] == "text":
        encoder = {"route": "tokenizer"}
    elif manifest["modality"] == "images":
        pixels = _pixels(backbone, manifest["settings"]["image_size"])
        pixels["white"] = stage["inputs"]["scale"]
        encoder = {"is_framed": False, "pooling": "first", "pixels": pixels}
    stage = stage | {"target": target, "encoder": encoder, "label_type": None}
    model = stage["model"] | {"coder": None}
    if manifest["modality"] != "columns":
        return stage | {"model": model}
    model["coder"] = {"slots": version_1.slots(stage["inputs"]), "folds": False}
    model["head"] = model["head"] | {"features.divisor": torch.tensor(1.0)}
    return stage | {"model": model, "inputs": version_1.raw_inputs(stage["inputs"])}


def sums_from_version_1(
    sums: dict[str, Any], stage: dict[str, Any], manifest: Manifest
) -> dict[str, Any]:
    """``stage`` is of version 1 too. Its rows have no fingerprints, and their spread is a guess."""
    inputs = stage["inputs"]
    rows = sum(record["rows"] for record in manifest["stages"] if record["time"] is None)
    targets = Histogram.empty()
    if scale := inputs["target"]:  # a long tail, as far out as the first stage's can have gone
        targets = targets.plus(scale[0] + scale[1] * np.geomspace(0.01, MOST_DEVIATIONS, 40))
    seen = Seen(targets=targets, clock=rows, unlisted_rows=rows, version_1_inputs=inputs).stored()
    coder = None
    if manifest["modality"] == "columns":
        head = RidgeHead(
            stage["model"]["width"],
            target="numbers" if inputs["target"] else "classes",
            random_features=manifest["settings"]["random_features"],
            normalize=False,
        )
        head.load_state_dict(stage["model"]["head"] | sums["heads"]["head"])
        summary = version_1.summary(inputs, rows, head.input_moments())
        coder = {"summary": summary.stored(), "past": []}
    return sums | {"seen": seen, "coder": coder, "tallies": {}}


def stage_of_version_1(
    part: Part, target: Target, inputs: dict[str, Any], history: Sequence[Mapping[str, Any]]
) -> int | None:
    """The stage that learned just this data, by the one digest that format 1 kept of it."""
    if part.count <= _MOST_BY_CHANCE:
        return None
    samples = part.samples(InputFormat(**inputs), target.encode(part))
    rows = torch.arange(0, len(samples), len(samples) // _ROWS_IN_DIGEST + 1)
    digest = hashlib.sha256(repr(part.texts).encode())
    for values in (samples.y, samples[rows] if samples.read else samples.x):
        digest.update(values.contiguous().numpy().data)
    return next((each["stage"] for each in history if digest.hexdigest() in each["digests"]), None)


def _pixels(backbone: Path, side: int) -> dict[str, Any]:
    """The size and the statistics, as format 1 took them from the library's settings."""
    config = json.loads((backbone / "config.json").read_bytes())
    if "architecture" in config:  # a model of timm
        config = config["pretrained_cfg"]
        size, mean, std = config["input_size"][1:], config["mean"], config["std"]
    else:
        config = json.loads((backbone / "preprocessor_config.json").read_bytes())
        sides = config["crop_size" if config.get("do_center_crop") else "size"]
        size = [sides.get("shortest_edge") or sides[key] for key in ("height", "width")]
        mean, std = [0.0] * 3, [1.0] * 3
        if config.get("do_normalize"):
            mean, std = config["image_mean"], config["image_std"]
    return {"size": [side, side] if side else size, "mean": mean, "std": std}


def with_todays_names(trained: dict[str, Tensor], encoder: nn.Module) -> dict[str, Tensor]:
    """transformers renames layers between its versions, so a trained weight may have lost its name.

    An anchored weight stays near its original. So its layer is the one with the nearest weight.
    """
    originals = dict(encoder.named_parameters())
    layers: dict[str, str] = {}  # from the stored name to today's
    renamed = {}
    # A layer's matrix comes first, and its bias follows that.
    for name, weight in sorted(trained.items(), key=lambda item: -item[1].numel()):
        layer, _, kind = name.rpartition(".")
        if name not in originals and layer not in layers:
            distances = sorted(
                (float((original.detach().cpu() - weight).norm()), today)
                for today, original in originals.items()
                if original.shape == weight.shape and today.endswith(kind) and today not in trained
            )
            if not distances or (distances[1:] and distances[0][0] > distances[1][0] / 2):
                raise KeyError(name)
            layers[layer] = distances[0][1].rpartition(".")[0]
        renamed[name if name in originals else f"{layers[layer]}.{kind}"] = weight
    return {name: renamed[name] for name in originals if name in renamed}
