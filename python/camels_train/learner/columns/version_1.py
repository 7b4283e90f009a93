"""The slots and the summary of a table's run of format 1, whose first stage fixed its scales."""

import math
from typing import Any

from torch import Tensor

from camels_train.data.inputs import MOST_DEVIATIONS
from camels_train.learner.columns.coding import Slot
from camels_train.learner.columns.summary import Summary
from camels_train.learner.histogram import Histogram


def raw_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    raw = inputs | {"is_raw": True, "centre": None, "spread": None}
    if not inputs["columns"]:
        return raw
    kinds = {}
    for name, old in inputs["kinds"].items():
        kinds[name] = {key: value for key, value in old.items() if key not in ("room", "at_first")}
        if "room" in old:
            kinds[name]["size"] = old["at_first"]
    return raw | {"kinds": kinds, "shape": (len(kinds),)}


def _columns(inputs: dict[str, Any]) -> list[tuple[str, dict[str, Any], float, float]]:
    kinds = inputs["kinds"] or {str(n): {"kind": "number"} for n in range(inputs["shape"][0])}
    return list(zip(kinds, kinds.values(), inputs["centre"], inputs["spread"], strict=True))


def slots(inputs: dict[str, Any]) -> list[Slot]:
    """For a head that does not divide its inputs."""
    gain = 1 / math.sqrt(inputs["shape"][0])
    own: list[Slot] = []
    extra: list[Slot] = []
    for name, kind, centre, spread in _columns(inputs):
        if kind["kind"] == "category":
            weight = gain * math.sqrt(min(4 / max(kind["at_first"], 1), 1))
            own += [Slot("category", name, value, weight=weight) for value in kind["values"]]
            spare = range(len(kind["values"]), kind["room"])
            own += [Slot("category", name, phase=place, weight=0.0) for place in spare]
            continue
        weight = 0.0 if kind.get("is_time") else gain / spread
        far = MOST_DEVIATIONS * spread if kind["kind"] == "date" else math.inf
        slot = Slot("number", name, centre=centre, weight=weight)
        own.append(slot._replace(low=centre - far, high=centre + far))
        if kind.get("gaps"):
            extra.append(Slot("empty", name, weight=gain))
        for cycle in kind.get("cycles", ()):
            cosine = Slot("wave", name, period=cycle, weight=gain)
            extra += [cosine._replace(phase=0.25), cosine]
    return own + extra


def summary(inputs: dict[str, Any], rows: int, moments: tuple[Tensor, Tensor] | None) -> Summary:
    """As far as the ``moments`` of the head's inputs tell it, and else as the first stage was."""
    means, variances = {}, {}  # of each slot's value less its centre, with empty cells as 0
    if moments is not None:
        found = zip(slots(inputs), moments[0].tolist(), moments[1].diagonal().tolist(), strict=True)
        for slot, mean, variance in (each for each in found if each[0].weight):
            key = slot.part, slot.column, slot.category
            means[key], variances[key] = mean / slot.weight, variance / slot.weight**2

    numbers, categories = {}, {}
    for name, kind, centre, spread in _columns(inputs):
        if kind["kind"] == "category":
            even = 1 / max(len(kind["values"]), 1)
            shares = {value: means.get(("category", name, value), even) for value in kind["values"]}
            categories[name] = {value: round(rows * share) for value, share in shares.items()}
            continue
        filled = max(1 - means.get(("empty", name, ""), 0.0), 1 / rows)
        shift = means.get(("number", name, ""), 0.0) / filled
        variance = variances.get(("number", name, ""), spread**2) / filled
        # A spread above the deviation stood for a long tail, which a bell would not show.
        deviation = max(math.sqrt(variance), spread) if variance > 0 else 0.0
        numbers[name] = Histogram.guessed(centre + shift, deviation, round(rows * filled))
    return Summary(rows, numbers, categories)
