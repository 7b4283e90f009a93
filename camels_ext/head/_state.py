"""A head's parts as flat tensors, and back."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from camels_ext.head import _sums
from camels_ext.head._calibration import Calibration
from camels_ext.head._features import CONSTANT, Features
from camels_ext.head._fitting import Tuning, Waiting
from camels_ext.head._solution import Solution
from camels_ext.head._tagging import Tagging

VERSION = 2
State = dict[str, Tensor]

OF_A_FIT: dict[str, Any] = {
    "tuning": Tuning,
    "waiting": Waiting,
    "solved": Solution,
    "trial": Solution,
    "calibration": Calibration,
    "tagging": Tagging,
}
_PARTS = {"features": Features, "sums": _sums.Sums} | OF_A_FIT
_OF_PARTS = ("features.input_parts", "features.feature_parts", "tuning.part_weights")  # optional


def flat(parts: dict[str, Any]) -> State:
    state = {}
    for name, part in parts.items():
        for field in dataclasses.fields(part):
            value = getattr(part, field.name)
            if not isinstance(value, Tensor):
                value = torch.tensor(value, dtype=torch.float64)
            state[f"{name}.{field.name}"] = value
    return state


def expected_keys(state: State) -> set[str]:
    """Those of each part that it has any of, or cannot do without."""
    names = {"features", "tuning", *(key.partition(".")[0] for key in state)} & set(_PARTS)
    if "solved" in names:
        names.add("calibration")
    fields = ((name, field) for name in names for field in dataclasses.fields(_PARTS[name]))
    return {"format_version", "settings", *(f"{name}.{field.name}" for name, field in fields)}


def parts(state: State, device: torch.device) -> dict[str, Any]:
    """The inverse of `flat`. The tensors are copies."""
    found = {}
    for name in {key.partition(".")[0] for key in state} & set(_PARTS):
        values = []
        for field in dataclasses.fields(_PARTS[name]):
            value, kind = state[f"{name}.{field.name}"], field.type
            values.append(
                kind(value) if kind is float or kind is bool else value.to(device, copy=True)
            )
        found[name] = _PARTS[name](*values)
    return found


def current(state: State, in_features: int) -> State:
    """The state in today's version, and with its sums unpacked."""
    state = dict(state)
    if "sums.units" in state and "sums.grams" in state:
        state["sums.grams"] = _sums.unpacked(state["sums.grams"], state.pop("sums.units"))
    if int(state.get("format_version", 1)) == 1:
        _from_version_1(state, in_features)
    for key in _OF_PARTS:
        state.setdefault(key, torch.empty(0, dtype=torch.int64))
    state.setdefault("tuning.uses_cosines", torch.tensor(0.0))
    return state


def _from_version_1(state: State, in_features: int) -> None:
    """Its inputs could not change, all its rows had the weight 1, and it kept no means."""
    state.setdefault("features.divisor", torch.tensor(math.sqrt(in_features)).float())
    tuning = Tuning()
    if "sums.grams" in state and "sums.cross" in state:
        rows = (state["sums.grams"][-2:, -1] / CONSTANT**2).round()
        sizes = (state["sums.cross"][:, -1] / CONSTANT).round()
        state |= {"sums.rows": rows, "sums.sizes": sizes, "sums.squares": rows.sum()}
        tuning.rows_then = float(rows.sum())
    solved = [f"solved.{name}" for name in ("weights", "offsets", "sharpness", "penalty", "losses")]
    if all(key in state for key in solved):
        weights, offsets, sharpness, penalty, losses = map(state.pop, solved)
        none, tuning.penalty = weights.new_empty(0), float(penalty)
        trial, whole = (Solution(weights[part], offsets[part], none, none) for part in (0, 1))
        calibration = Calibration.empty(weights.device)
        calibration.sharpness, calibration.losses = sharpness, losses
        state |= flat({"trial": trial, "solved": whole, "calibration": calibration})
    state |= flat({"tuning": tuning})
