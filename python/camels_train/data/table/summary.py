"""The lines that say what was understood of a table."""

from collections.abc import Iterator

import numpy as np

from camels_train.data import labels
from camels_train.data.inputs import MEDIA, InputFormat
from camels_train.data.table.features import Column, Columns
from camels_train.data.table.raw import MOST_CATEGORIES
from camels_train.data.table.roles import Roles
from camels_train.messages import counted, listed, with_counts

_HEADINGS = {
    "number": "Numbers",
    "boolean": "Booleans",
    "category": "Categories",
    "date": "Dates",
    "text": "Text",
    "image": "Images",
}
_STAND_INS = {"text": "a text of no words", "image": "a white image"}
_ROWS_TO_SEE_AN_ORDER = 100


def _empty_cells(column: Column) -> int:
    if column.kind in MEDIA:
        return sum(cell is None or cell == "" for cell in column.media)
    if column.names is not None:
        return int((column.values[:] < 0).sum())
    return int(np.isnan(column.values[:]).sum()) if column.values.dtype.kind == "f" else 0


def _only_rises(column: Column) -> bool:
    values = column.values[:]
    is_whole = column.kind == "number" and values.dtype.kind in "iu"
    parts = values[:_ROWS_TO_SEE_AN_ORDER], values
    is_long = len(values) >= _ROWS_TO_SEE_AN_ORDER
    return is_whole and is_long and all((part[1:] > part[:-1]).all() for part in parts)


def left_out(roles: Roles) -> Iterator[str]:
    for why in dict.fromkeys(roles.left_out.values()):
        yield f"Left out ({why}): {listed(n for n, own in roles.left_out.items() if own == why)}"


def describe(roles: Roles, columns: Columns) -> Iterator[str]:
    parts = {"Label": roles.label, "tasks": roles.task, "time": roles.time, "ids": roles.id}
    yield "; ".join(f"{role}: {name!r}" for role, name in parts.items() if name)
    for kind, heading in _HEADINGS.items():
        shown = [
            name if column.names is None else f"{name} ({len(set(column.names) - {''}):,})"
            for name, column in columns.items()
            if column.kind == kind
        ]
        yield from [f"{heading} ({len(shown):,}): {listed(shown)}"] if shown else []
    if empty := with_counts({name: _empty_cells(column) for name, column in columns.items()}):
        yield f"Empty cells: {empty}"
    yield from left_out(roles)
    for name, column in columns.items():
        yield from (f"In {name!r}, {pair}" for pair in labels.near_twins(column.names or ()))
        if _only_rises(column):
            yield f"{name!r} rises with every row. If it is an id, name it in --ignore-columns."


def additions(before: InputFormat, after: InputFormat) -> Iterator[str]:
    if new := (after.columns or [])[len(before.columns or ()) :]:
        yield f"New inputs: {listed(new)}"
    for name, kind in (before.kinds or {}).items():
        if (after.kinds or {})[name]["kind"] != kind["kind"]:
            yield f"{name!r} now holds numbers. Read as empty: {listed(kind['values'])}"
        known = set(kind.get("values", ()))
        if new := [v for v in (after.kinds or {})[name].get("values", ()) if v not in known]:
            yield f"New categories of {name!r}: {listed(new)}"


def _unknown(inputs: InputFormat, columns: Columns) -> Iterator[tuple[str, list[str]]]:
    for name, column in columns.items():
        if column.names is not None:
            known = {"", *(inputs.kinds or {})[name]["values"]}
            if unknown := sorted(set(column.names) - known):
                yield name, unknown


def unnamed_categories(inputs: InputFormat, columns: Columns, fewest_rows: int) -> Iterator[str]:
    """It names none of them, since notes may be kept."""
    for name, unknown in _unknown(inputs, columns):
        kind = (inputs.kinds or {})[name]
        why = f"in fewer than {fewest_rows} rows"
        if len(kind["values"]) >= kind.get("room", MOST_CATEGORIES):
            why += f", or past the {len(kind['values']):,} that it has room for"
        yield f"Not stored, and read as empty: {counted(len(unknown), 'value')} of {name!r} {why}."


def unseen_gaps(inputs: InputFormat, columns: Columns) -> Iterator[str]:
    for name, column in columns.items():
        has_gaps = (inputs.kinds or {}).get(name, {}).get("gaps")
        if column.names is None and not has_gaps and (count := _empty_cells(column)):
            stand_in = _STAND_INS.get(column.kind, "the training rows' mean")
            yield f"{name!r} has {counted(count, 'empty cell')}, read as {stand_in}."


def surprises(inputs: InputFormat, columns: Columns) -> Iterator[str]:
    """On the cells that the model has not been taught to read."""
    for name, unknown in _unknown(inputs, columns):
        yield f"Categories of {name!r} not learned, and read as empty: {listed(unknown)}."
    yield from unseen_gaps(inputs, columns)
