"""The lines that say what was understood of a table."""

from collections.abc import Iterator

import numpy as np

from camels_train.data import labels
from camels_train.data.inputs import InputFormat
from camels_train.data.messages import counted, listed, with_counts
from camels_train.data.table.features import Column, Columns
from camels_train.data.table.roles import Roles

_HEADINGS = {
    "number": "Numbers",
    "boolean": "Booleans",
    "category": "Categories",
    "date": "Dates",
    "text": "Text",
}
_ROWS_TO_SEE_AN_ORDER = 100


def _empty_cells(column: Column) -> int:
    if column.kind == "text":
        return int((column.values == "").sum())
    if column.names is not None:
        return int((column.values < 0).sum())
    return int(np.isnan(column.values).sum()) if column.values.dtype.kind == "f" else 0


def _only_rises(column: Column) -> bool:
    values = column.values
    is_whole = column.kind == "number" and values.dtype.kind in "iu"
    parts = values[:_ROWS_TO_SEE_AN_ORDER], values
    is_long = len(values) >= _ROWS_TO_SEE_AN_ORDER
    return is_whole and is_long and all((part[1:] > part[:-1]).all() for part in parts)


def left_out(roles: Roles) -> Iterator[str]:
    for why in dict.fromkeys(roles.left_out.values()):
        yield f"Left out ({why}): {listed(n for n, own in roles.left_out.items() if own == why)}"


def describe(roles: Roles, columns: Columns) -> Iterator[str]:
    parts = {"Label": roles.label, "tasks": roles.task, "time": roles.time}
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


def new_categories(before: InputFormat, after: InputFormat) -> Iterator[str]:
    for name, kind in (before.kinds or {}).items():
        if new := (after.kinds or {})[name].get("values", [])[len(kind.get("values", ())) :]:
            yield f"New categories of {name!r}: {listed(new)}"


def surprises(inputs: InputFormat, columns: Columns) -> Iterator[str]:
    """On the cells that the model has not been taught to read."""
    for name, column in columns.items():
        kind = (inputs.kinds or {}).get(name, {})
        if column.names is not None:
            if unknown := sorted(set(column.names) - {"", *kind["values"]}):
                yield f"Categories of {name!r} not learned, and read as empty: {listed(unknown)}."
        elif not kind.get("gaps") and (count := _empty_cells(column)):
            stand_in = "a text of no words" if column.kind == "text" else "the training rows' mean"
            yield f"{name!r} has {counted(count, 'empty cell')}, read as {stand_in}."
