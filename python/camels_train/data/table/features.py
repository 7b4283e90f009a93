"""A table's columns, and the inputs that `camels train` makes of them and stores as plain data.

A row is held as one number for each column, and then the extra numbers of some: whether the cell
was empty, and a date's place in the day, the week and the year. A category is held as its number,
and `InputFormat.scaled` makes it one-hot.
"""

import copy
import math
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from camels_train.data import labels, limits, scratch
from camels_train.data.inputs import (
    CYCLES,
    DAY,
    MOST_DEVIATIONS,
    Array,
    InputFormat,
    centre_and_spread,
)
from camels_train.data.table import pictures
from camels_train.data.table.header import find
from camels_train.data.table.layout import Expected, names_in
from camels_train.data.table.long_frame import LongFrame
from camels_train.data.table.sheet import Sheet

_MOST_CATEGORIES, _LEAST_SPARE = 1000, 8
_CELLS_PER_BLOCK = 2**21
_TO_MEND = "Mend it, or empty the cell."
_NOT_A_DATE = "Mend it, or name the column in --category-columns or --ignore-columns."
_AS_EMPTY = "name the column in --number-columns to read such cells as empty."
_NO_LONGER_A_NUMBER = f"Mend it, or {_AS_EMPTY}"
_NOT_A_NUMBER = (
    "Mend it, or name the column in --number-columns (such cells then count as empty), "
    "--category-columns or --ignore-columns."
)
_In = TypeVar("_In")
_Out = TypeVar("_Out")
Kind = dict[str, Any]


def _on_all_cores(function: Callable[[_In], _Out], items: Iterable[_In]) -> list[_Out]:
    with ThreadPoolExecutor(limits.THREADS) as pool:
        return list(pool.map(function, items))


@dataclass(frozen=True)
class Column:
    kind: str
    # Numbers, seconds, or for a category places in `names`. Empty is NaN or -1.
    values: scratch.AnyArray
    names: list[str] | None = None
    order: str | None = None  # of day and month
    media: Sequence[Any] = ()  # texts or images, for which `values` is NaN. Empty is "" or None.

    @classmethod
    def of_media(cls, kind: str, cells: Iterable[Any], sheet: Sheet) -> "Column":
        frame = sheet.frame
        media = scratch.stored(cells, frame.file) if isinstance(frame, LongFrame) else list(cells)
        return cls(kind, np.broadcast_to(np.nan, len(media)), media=media)

    def put_away(self, file: scratch.File) -> "Column":
        if self.media:
            return self
        values = scratch.DiskArray.empty(self.values.shape, self.values.dtype, file)
        values[:] = self.values[:]
        return replace(self, values=values)


Columns = dict[str, Column]


def parse_column(sheet: Sheet, name: str, kind: str, expected: Expected) -> Column:
    settings, inputs = expected.settings, expected.inputs
    known = ((inputs and inputs.kinds) or {}).get(name, {})
    if kind == "category":
        codes, distinct = sheet.coded(name)
        return Column(
            kind, codes, labels.category_names(distinct.tolist(), known.get("values", ()))
        )
    if kind == "text":
        cells = sheet.text(name)
        some = (
            cells.iloc[rows].fillna("").str.strip() for rows in scratch.blocks((len(cells), 64))
        )
        texts = (unicodedata.normalize("NFC", cell) for each in some for cell in each.tolist())
        return Column.of_media(kind, texts, sheet)
    if kind == "image":
        return Column.of_media(kind, pictures.parse(sheet, name, expected), sheet)
    if kind == "date":
        advice = _TO_MEND if inputs else _NOT_A_DATE
        values, order = sheet.dates(
            name, None if settings.dates == "auto" else settings.dates, known.get("order"), advice
        )
        return Column(kind, values, order=order)
    if words := known.get("words") or known.get("values"):  # that it held before it held numbers
        sheet = sheet.without(name, words)
    is_lenient = any(find([name], given) for given in names_in(settings.number_columns))
    advice = _NO_LONGER_A_NUMBER if inputs else _NOT_A_NUMBER
    advice = f"Write true or false, or {_AS_EMPTY}" if kind == "boolean" else advice
    return Column(kind, sheet.numbers(name, None if is_lenient else advice))


def parse(sheet: Sheet, kinds: dict[str, str], expected: Expected) -> Columns:
    if isinstance(frame := sheet.frame, LongFrame):  # which holds one column at a time
        return {
            name: parse_column(sheet, name, kind, expected).put_away(frame.file)
            for name, kind in kinds.items()
        }

    def with_problems(name: str) -> tuple[Column, list[str]]:
        own = copy.copy(sheet)
        own.problems = []  # so that they come in the order of the columns
        return parse_column(own, name, kinds[name], expected), own.problems

    parsed = _on_all_cores(with_problems, kinds)
    sheet.problems += [problem for _, problems in parsed for problem in problems]
    return {name: column for name, (column, _) in zip(kinds, parsed, strict=True)}


def category_counts(column: Column, rows: Array) -> dict[str, int]:
    """The most frequent comes first."""
    counts: dict[str, int] = {}
    assert column.names is not None
    found = np.bincount(column.values[:][rows] + 1, minlength=len(column.names) + 1)[1:]
    for name, count in zip(column.names, found.tolist(), strict=True):
        if name and count:
            counts[name] = counts.get(name, 0) + count
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _by_frequency(column: Column, rows: Array, fewest_rows: int) -> list[str]:
    """Those in these rows, but not one that is rare in the whole table, and may be personal."""
    in_table = category_counts(column, np.arange(len(column.values)))
    return [name for name in category_counts(column, rows) if in_table[name] >= fewest_rows]


def _amounts(columns: Columns, name: str, kind: Kind, rows: Array) -> Array:
    values: Array = columns[name].values[rows].astype(np.float64, copy=False)
    return values - columns[kind["since"]].values[rows] if kind.get("since") else values


def _cycles(seconds: Array) -> list[float]:
    """Those that the training rows go round at least twice, and not always at one point."""
    seconds = seconds[~np.isnan(seconds)]
    if len(seconds) == 0:
        return []
    span, is_clock = np.ptp(seconds), 0 <= seconds.min() <= seconds.max() < DAY
    some = seconds[:: len(seconds) // 10_000 + 1]
    return [c for c in CYCLES if (span >= 2 * c or (is_clock and c == DAY)) and np.ptp(some % c)]


def fit(columns: Columns, rows: Array, time: str | None, fewest_rows: int) -> InputFormat:
    # Further dates count from the first full one, so that a start and an end give a duration.
    dated = [name for name, column in columns.items() if column.kind == "date"]
    whole = [name for name in dated if not np.isnan(columns[name].values[rows]).any()]
    first_date = time if time in dated else next(iter(whole), None)

    def fit_one(name: str) -> tuple[Kind, float, float]:
        column = columns[name]
        kind: Kind = {"kind": column.kind}
        if column.kind == "text":
            return kind, 0.0, 1.0
        if column.kind == "category":
            values = _by_frequency(column, rows, fewest_rows)[:_MOST_CATEGORIES]
            room = len(values) + max(len(values) // 4, _LEAST_SPARE)
            return kind | {"values": values, "room": room}, 0.0, 1.0
        if column.kind == "date":
            kind["since"] = None if name == first_date else first_date
            # Later rows all lie beyond the training rows in time, so time itself teaches nothing.
            kind |= {"is_time": name == time, "order": column.order}
            kind["cycles"] = _cycles(column.values[rows])
        amounts = _amounts(columns, name, kind, rows)
        is_empty = np.isnan(amounts)
        kind["gaps"] = bool(is_empty.any())
        amounts = amounts[~is_empty] if kind["gaps"] else amounts
        centre, spread = centre_and_spread(amounts if len(amounts) else np.zeros(1))
        return kind, float(centre), float(spread)

    kinds, centre, spread = map(list, zip(*_on_all_cores(fit_one, columns), strict=True))
    extra = sum(kind.get("gaps", 0) + 2 * len(kind.get("cycles", ())) for kind in kinds)
    return InputFormat(
        (len(columns) + extra,),
        columns=list(columns),
        centre=centre,
        spread=spread,
        kinds=dict(zip(columns, kinds, strict=True)),
    )


def with_new_categories(
    inputs: InputFormat, columns: Columns, rows: Array, fewest_rows: int
) -> InputFormat:
    """Each takes one of its column's spare inputs, while any is left."""
    kinds = dict(inputs.kinds or {})
    for name, kind in kinds.items():
        if kind["kind"] == "category":
            found = _by_frequency(columns[name], rows, fewest_rows)
            values = list(dict.fromkeys([*kind["values"], *found]))
            kinds[name] = kind | {"values": values[: kind["room"]]}
    return replace(inputs, kinds=kinds) if kinds else inputs


def encode(inputs: InputFormat, columns: Columns, rows: Tensor) -> Tensor:
    assert inputs.centre is not None
    assert inputs.spread is not None
    kinds, numbering = inputs.kinds or {}, {}
    for name, column in columns.items():
        if column.names is not None:
            known = {value: number for number, value in enumerate(kinds[name]["values"])}
            numbering[name] = np.array([*(known.get(n, -1) for n in column.names), -1], np.float32)
    statistics = list(zip(columns, inputs.centre, inputs.spread, strict=True))
    held = torch.empty(len(rows), *inputs.shape)

    def fill(block: tuple[Tensor, Tensor]) -> None:
        some, target = block[0].numpy(), block[1]
        slots = np.empty((target.shape[1], len(some)), np.float32)
        extra = iter(slots[len(columns) :])
        for slot, (name, centre, spread) in zip(slots, statistics, strict=False):
            if name in numbering:
                slot[:] = numbering[name][columns[name].values[some]]
                continue
            kind = kinds.get(name, {})
            with np.errstate(over="ignore"):
                slot[:] = (_amounts(columns, name, kind, some) - centre) / spread
            is_empty = np.isnan(slot)
            slot[is_empty] = 0
            if kind.get("gaps"):
                next(extra)[:] = is_empty
            if kind.get("kind") == "date":
                bound = 0 if kind["is_time"] else MOST_DEVIATIONS
                slot.clip(-bound, bound, out=slot)
            for cycle in kind.get("cycles", ()):
                turns = columns[name].values[some] / cycle
                angle = (2 * math.pi * (turns - np.floor(turns))).astype(np.float32)
                for wave in (np.sin, np.cos):
                    next(extra)[:] = np.nan_to_num(wave(angle), copy=False)
        target.numpy()[:] = slots.T

    size = max(_CELLS_PER_BLOCK // inputs.shape[0], 4096)
    _on_all_cores(fill, zip(rows.split(size), held.split(size), strict=True))
    return held
