"""Converts results and checkpoints of earlier formats as they load."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from camels_ext.recipes import recipe
from camels_train.config.settings import FLAGS
from camels_train.experiments.engine.trainer import History

RESULTS_VERSION = 2
CHECKPOINT_VERSION = 5
# Stands for the parent of a stage whose format did not name one.
UNRECORDED = "unrecorded"

_ADDED_FLAGS = (
    *("test_data", "target", "time_column", "time_order", "category_columns", "number_columns"),
    *("no_header", "sheet", "encoding", "dates", "min_category_rows"),
    *("tag_separator", "quotes", "image_root"),
)
# For each method, the count that was stored as a float, and rounded down where it was used.
_COUNTS = {"ewc": "samples", "mas": "samples", "ogd": "directions"}
_PARTS = ("output_names", "fingerprint", "model", "optimizer", "scaler", "method", "detector")
_INPUTS = ("shape", "scale", "as_bytes", "columns", "centre", "spread")


def _config(stored: Mapping[str, Any]) -> dict[str, Any]:
    config = {name: FLAGS[name].default for name in _ADDED_FLAGS} | dict(stored)
    options = config["options"] = dict(config["options"])
    if count := _COUNTS.get(config["method"]):
        options[count] = int(options[count])
    # The terms once had a pass of their own, in which these shares had no effect. In the training
    # pass, the shares of 0 that such a run may hold would switch the anchor off.
    had_own_pass = config.pop("geometry_pass", "separate") == "separate"
    if had_own_pass and config["method"] == "camels-plus":
        usual = recipe("camels-plus")
        options.update(anchor_share=usual.anchor_share, logit_share=usual.logit_share)
    return config


def upgrade_results(results: Mapping[str, Any]) -> dict[str, Any]:
    upgraded = dict(results)
    if results["format_version"] < RESULTS_VERSION:
        upgraded.update(format_version=RESULTS_VERSION, config=_config(results["config"]))
        upgraded.setdefault("parent", UNRECORDED)
        upgraded.setdefault("digests", {"data": None, "model": None})
    return upgraded


def expected_entries(state: dict[str, Any]) -> list[str]:
    """What a checkpoint held when it was written. From version 2 on, it lists that itself."""
    if state["format_version"] > 1:
        return list(state["entries"])
    history = [field.name for field in dataclasses.fields(History) if field.name != "error_matrix"]
    return [
        *_PARTS,
        "random",
        *(f"inputs/{name}" for name in _INPUTS),
        *(f"history/{name}" for name in history),
    ]


def upgrade_checkpoint(state: dict[str, Any]) -> None:
    """Changes ``state`` in place."""
    if state["format_version"] < 4:
        _to_version_4(state)
    state.setdefault("sizes", None)  # its scales stay as they were fitted
    state["format_version"] = CHECKPOINT_VERSION


def _to_version_4(state: dict[str, Any]) -> None:
    config, method = _config(state["config"]), state["method"]
    if state["format_version"] == 1 and "memory" in method:
        # It held the margins times their strength.
        margins, strength = method.pop("margins"), config["old_class_margin"]
        method["margin"] = {
            "format_version": 1,
            "class_sizes": dict(enumerate(method.pop("class_sizes").long().tolist())),
            "margins": (margins / strength).tolist() if strength else [],
        }
    if config["method"] == "camels-plus":
        classes, width = state["model"]["head.weight"].shape
        method.setdefault("heads", torch.empty(0, classes, width + 1))
    state["config"] = config
    state.pop("exact_splits", None)
    state.setdefault("parent", UNRECORDED)
    state.setdefault("digests", {"data": state["fingerprint"], "model": None})
    state.setdefault("device_random", {})
