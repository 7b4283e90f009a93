"""Preprocessing for stages in time order, in which no stage is shaped by a later one.

Each column is held in the units of the first stage in which it varies. These never change, so a
replay memory stays valid. As each stage begins, the model is told how large its inputs and its
target have been so far, and divides by that.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camels_train.data.inputs import CYCLES, MOST_DEVIATIONS, InputFormat, centre_and_spread
from camels_train.data.samples import Samples
from camels_train.data.source import Source

_LEAST_SPARE, _MOST_SPARE = 64, 500  # inputs for the categories that later stages add to a column
_WILD_SHARE = 0.01  # of a stage's rows
_ROUNDING = 1e-12  # the most that a mean is off by, as a share of it


class Sizes(NamedTuple):
    """Of the training rows up to the end of each stage. What has not varied yet has the size 0."""

    inputs: Tensor | None  # (stages, the encoder's inputs), or for images (stages, 1)
    target: Tensor | None  # (stages,), if it is a number


class _SoFar(NamedTuple):
    """Each has a row for each stage, which counts the earlier stages too."""

    low: Tensor
    high: Tensor
    size: Tensor  # like a spread, but about 0


def fit_by_stage(source: Source, train: Samples, is_continued: bool) -> tuple[InputFormat, Sizes]:
    """``train`` holds row numbers. ``is_continued`` says that an earlier run has set the units."""
    tasks = torch.zeros_like(train.held) if train.tasks is None else train.tasks
    numbers = range(int(tasks.max()) + 1)
    stages = [train.where(tasks == number) for number in numbers]
    fits = [source.fit(train.held[tasks <= number])[0] for number in numbers]

    inputs, input_sizes = fits[0], None
    if inputs.centre is not None:
        inputs, input_sizes = _fit_columns(source, stages, fits, is_continued)
    elif inputs.dtype is None and not is_continued:
        inputs, input_sizes = _fit_images(fits)
    if not train.y.is_floating_point():
        return inputs, Sizes(input_sizes, None)

    centre, spread = inputs.target or map(float, centre_and_spread(stages[0].y.numpy()))
    y = _so_far((stage.y - centre) / spread for stage in stages)
    target_sizes = (y.size * _has_varied(y, centre / spread, is_continued)).float()
    return replace(inputs, target=[centre, spread]), Sizes(input_sizes, target_sizes)


def _without_wild(values: Tensor) -> Tensor:
    """Draws in the few far values, which would else set a scale that hides all the others."""
    usual_count = max(len(values) - math.ceil(_WILD_SHARE * len(values)), 1)
    usual = values.abs().kthvalue(usual_count, dim=0).values
    bound = (2 * usual).clamp(min=MOST_DEVIATIONS)
    return values.clamp(-bound, bound)


def _so_far(stages: Iterable[Tensor]) -> _SoFar:
    lows, highs, squares, counts = [], [], [], []
    for values in map(_without_wild, stages):
        lows.append(values.amin(dim=0).double())
        highs.append(values.amax(dim=0).double())
        squares.append(torch.linalg.vector_norm(values, dim=0, dtype=torch.float64).square())
        counts.append(torch.full_like(lows[-1], len(values)))
    low, high = torch.stack(lows).cummin(dim=0).values, torch.stack(highs).cummax(dim=0).values
    mean_square = torch.stack(squares).cumsum(dim=0) / torch.stack(counts).cumsum(dim=0)
    reach = torch.maximum(-low, high)
    return _SoFar(low, high, torch.maximum(mean_square.sqrt(), reach / MOST_DEVIATIONS))


def _has_varied(held: _SoFar, centre: Tensor | float, is_continued: bool) -> Tensor:
    """``centre`` is in spreads. An earlier run has held what did not vary as 0."""
    change = held.size if is_continued else held.high - held.low
    return change > _ROUNDING * torch.as_tensor(centre).abs()


def _fit_images(fits: Sequence[InputFormat]) -> tuple[InputFormat, Tensor]:
    # Pixels far above a format's scale are refused. A power of two raises it and rounds nothing.
    first = fits[0].scale
    scale = first * 2.0 ** math.floor(math.log2(fits[-1].scale / first))
    return replace(fits[0], scale=scale), torch.tensor([[fit.scale / scale] for fit in fits])


def _fit_columns(
    source: Source, stages: Sequence[Samples], fits: Sequence[InputFormat], is_continued: bool
) -> tuple[InputFormat, Tensor]:
    def measure(inputs: InputFormat) -> _SoFar:
        read = source.train.reader(inputs)
        return _so_far(read(stage.held) for stage in stages)

    inputs = fits[0]
    if inputs.kinds:
        inputs = _with_later_categories(inputs, fits)
        if len(fits) > 1 and not is_continued:
            inputs = _with_room(inputs, fits[0])
    held = measure(inputs)
    centre, spread = torch.tensor([inputs.centre, inputs.spread], dtype=torch.float64)
    centres = torch.nn.functional.pad(centre / spread, (0, inputs.shape[0] - len(centre)))
    has_varied = _has_varied(held, centres, is_continued)
    if not is_continued:
        inputs = _with_later_units(inputs, fits, has_varied)
        held = measure(inputs)
    if not inputs.kinds:
        return inputs, (held.size * has_varied).float()
    return inputs, _table_sizes(inputs, fits, held.size * has_varied, is_continued)


def _kinds(inputs: InputFormat) -> list[dict[str, Any]]:
    return list((inputs.kinds or {}).values())


def _categories(fits: Sequence[InputFormat], place: int) -> tuple[list[str], list[int]]:
    """A column's categories in the order of their stages, and how many each stage knows."""
    known: dict[str, None] = {}
    counts = []
    for fit in fits:
        known.update(dict.fromkeys(_kinds(fit)[place]["values"]))
        counts.append(len(known))
    return list(known), counts


def _with_later_categories(inputs: InputFormat, fits: Sequence[InputFormat]) -> InputFormat:
    kinds = dict(inputs.kinds or {})
    for place, (name, kind) in enumerate(kinds.items()):
        if kind["kind"] == "category":
            most = _kinds(fits[-1])[place]["room"]
            kinds[name] = kind | {"values": _categories(fits, place)[0][:most]}
    return replace(inputs, kinds=kinds)


def _with_room(inputs: InputFormat, first: InputFormat) -> InputFormat:
    """With inputs for the categories, empty cells and cycles that later stages may bring."""
    kinds = dict(inputs.kinds or {})
    for (name, kind), at_first in zip(kinds.items(), _kinds(first), strict=True):
        if kind["kind"] == "category":
            count = len(at_first["values"])
            room = count + min(max(3 * count, _LEAST_SPARE), _MOST_SPARE)
            if len(kind["values"]) > room:  # better to widen the model than to lose them
                room = len(kind["values"]) + _LEAST_SPARE
            kinds[name] = kind | {"room": room}
            continue
        # A full table of numbers keeps its width, so that arrays can stand for it.
        kinds[name] = kind | {"gaps": first.needs_a_table}
        if kind["kind"] == "date":
            kinds[name]["cycles"] = list(CYCLES)
    extra = sum(kind.get("gaps", 0) + 2 * len(kind.get("cycles", ())) for kind in kinds.values())
    return replace(inputs, shape=(len(kinds) + extra,), kinds=kinds)


def _with_later_units(
    inputs: InputFormat, fits: Sequence[InputFormat], has_varied: Tensor
) -> InputFormat:
    """A column that is constant or empty at first takes its units from a later stage."""
    centre, spread = list(inputs.centre or ()), list(inputs.spread or ())
    kinds = _kinds(inputs)
    for place, stage in enumerate(has_varied.int().argmax(dim=0)[: len(centre)].tolist()):
        fit = fits[stage]
        assert fit.centre is not None
        assert fit.spread is not None
        # A later fit may count a date from another column.
        if stage and (not kinds or _kinds(fit)[place].get("since") == kinds[place].get("since")):
            centre[place], spread[place] = fit.centre[place], fit.spread[place]
    return replace(inputs, centre=centre, spread=spread)


def _table_sizes(
    inputs: InputFormat, fits: Sequence[InputFormat], held: Tensor, is_continued: bool
) -> Tensor:
    """From the sizes of the held numbers. A category, a mark or a cycle has the size 0 or 1."""
    kinds = _kinds(inputs)
    columns: list[Tensor] = []
    extras: list[Tensor] = []
    for place, kind in enumerate(kinds):
        if kind["kind"] == "category":
            counts = torch.tensor(_categories(fits, place)[1])
            columns.append(torch.arange(kind["room"]) < counts[:, None])
            continue
        columns.append(held[:, place, None])
        if kind.get("gaps"):
            extras.append(held[:, len(kinds) + len(extras), None] > 0)
        for cycle in kind.get("cycles", ()):
            # An earlier run's format has every cycle, and that run has settled which of them count.
            is_known = torch.tensor([[cycle in _kinds(fit)[place]["cycles"]] for fit in fits])
            is_known &= not is_continued
            extras += [is_known, is_known]  # its sine and its cosine
    return torch.cat([part.float() for part in (*columns, *extras)], dim=1)
