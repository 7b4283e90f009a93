"""Taking a head's sums from one coding of a table to another, on made-up rows."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head import RidgeHead
from camels_train import progress
from camels_train.data import InputFormat
from camels_train.learner.columns.coding import Coding, Slot, column_names
from camels_train.learner.columns.summary import Summary

_MADE_UP_PER_FEATURE, _FEWEST_MADE_UP = 6, 8192
_ROWS_AT_ONCE = 2048
_MOST_TO_REFINE = 256  # inputs. With more it would take minutes.


def carry(
    head: RidgeHead,
    before: Coding,
    after: Coding,
    summary: Summary,
    like: RidgeHead | None = None,
) -> None:
    """``summary`` is of the rows in the sums, and ``like`` is as for `RidgeHead.recode`."""
    progress.report("changing the scales", 0, 1)
    count = max(_MADE_UP_PER_FEATURE * head.random_features, _FEWEST_MADE_UP)
    rows = summary.made_up(count, before.inputs, _correlations(head, before, summary))
    others = head.in_features - len(after.slots)  # embeddings, which stay as they are
    if head.in_features <= _MOST_TO_REFINE and not others:
        _make_lifelike(rows, head, before, before.inputs)
    old, new = (F.pad(_coded(coding, rows), (others, 0)) for coding in (before, after))
    head.recode(old, new, like)
    progress.report("changing the scales", 1, 1)


def squared_move(head: RidgeHead, before: Coding, after: Coding, summary: Summary) -> float:
    """Of a typical row, whose own length is about 1."""
    if before.slots == after.slots and before.inputs.kinds == after.inputs.kinds:
        return 0.0
    rows = summary.made_up(_ROWS_AT_ONCE, before.inputs, _correlations(head, before, summary))
    return float((after(rows) - before(rows)).square().sum(dim=1).mean())


def _coded(coding: Coding, rows: Tensor) -> Tensor:
    return torch.cat([coding(some) for some in rows.split(_ROWS_AT_ONCE)])


def _make_lifelike(rows: Tensor, head: RidgeHead, coding: Coding, inputs: InputFormat) -> None:
    """Moves the numbers in raw rows. A date stays, since other inputs depend on it too."""
    names, kinds = column_names(inputs), inputs.kinds or {}
    numbers = {
        place: slot
        for place, slot in enumerate(coding.slots)
        if slot.part == "number" and slot.weight and "cycles" not in kinds.get(slot.column, ())
    }
    z = _coded(coding, rows)
    movable = torch.zeros_like(z, dtype=torch.bool)
    for place, slot in numbers.items():
        cells = rows[:, names.index(slot.column)]
        movable[:, place] = (slot.low < cells) & (cells < slot.high)
    if movable.any():
        steps = (head.lifelike(z, movable) - z).double()
        for place, slot in numbers.items():
            rows[:, names.index(slot.column)] += steps[:, place] / slot.weight


def input_move(old: Slot, new: Slot, earlier: Summary) -> float:
    """The mean squared change of an input over the earlier rows."""
    if old.part != new.part:
        return np.inf
    if old == new or new.part != "number" or new.column not in earlier.numbers:
        return 0.0
    histogram = earlier.numbers[new.column]
    deviations = np.sqrt(histogram.variances)
    values = np.stack([histogram.values - deviations, histogram.values + deviations])
    was, now = ((values.clip(s.low, s.high) - s.centre) * s.weight for s in (old, new))
    return float(((now - was) ** 2).mean(axis=0) @ histogram.counts) / earlier.rows


def _correlations(head: RidgeHead, coding: Coding, earlier: Summary) -> Tensor:
    """Among the columns of numbers, as far as the head's sums tell them."""
    identity = torch.eye(len(earlier.numbers), dtype=torch.float64)
    if (moments := head.input_moments()) is None:
        return identity
    places = {s.column: n for n, s in enumerate(coding.slots) if s.part in ("number", "direction")}
    chosen = torch.tensor([places.get(name, -1) for name in earlier.numbers], dtype=torch.int64)
    own = slice(head.in_features - len(coding.slots), None)
    covariance = moments[1][own, own][chosen][:, chosen]
    deviations = covariance.diagonal().clamp(min=0).sqrt()
    varies = (chosen >= 0) & (deviations > 1e-6)
    found = covariance / deviations.outer(deviations)
    return torch.where(varies.outer(varies), found, identity)
