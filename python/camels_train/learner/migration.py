"""Runs of `camels fit` in format 1, converted as they are read."""

import json
from pathlib import Path
from typing import Any

from camels_train.store.manifest import Manifest


def manifest_from_version_1(manifest: Manifest) -> Manifest:
    for record in manifest["stages"]:
        record["digests"] = [record.pop("digest")]
    return manifest


def stage_from_version_1(
    stage: dict[str, Any], number: int, manifest: Manifest, backbone: Path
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
    return stage | {"target": target, "encoder": encoder, "steps": number, "label_type": None}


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
