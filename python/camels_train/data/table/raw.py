"""A table as `camels fit` reads it: one raw number for each cell, and NaN for an empty one.

A date is its seconds, and a category its place among the column's `values`. The learner chooses the
scales, and may revise them.
"""

import hashlib
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from camels_train.data import scratch
from camels_train.data.inputs import CYCLES, MEDIA, Array, InputFormat
from camels_train.data.table.features import Column, Columns, Kind, category_counts

MOST_CATEGORIES = 4000  # of a column, that have an input. They are the most frequent ones.
_MOST_COUNTED, _LARGEST_SIZE = 50_000, 1000


def empty_format(layout: dict[str, Any]) -> InputFormat:
    return InputFormat((0,), columns=[], kinds={}, layout=layout, is_raw=True)


def extended(
    inputs: InputFormat, columns: Columns, rows: Array, time: str | None, fewest_rows: int
) -> InputFormat:
    """With the columns and the categories that these rows bring."""
    kinds = dict(inputs.kinds or {})
    for name, column in columns.items():
        if name not in kinds:
            kinds[name] = {"kind": column.kind, "is_late": bool(inputs.kinds)}
            if column.kind == "date":
                kinds[name] |= _new_date(name, columns, inputs, time)
        elif kinds[name]["kind"] != column.kind:  # its earlier words now count as empty cells
            kinds[name] = {"kind": column.kind, "words": kinds[name]["values"], "gaps": True}

    salt, tallies = inputs.salt or new_salt(), dict(inputs.tallies or {})
    for name, column in columns.items():
        if column.kind == "category":
            counts = category_counts(column, rows)
            found, tallies[name] = _categories(
                kinds[name], tallies.get(name, {}), counts, salt, fewest_rows
            )
            found["gaps"] = kinds[name].get("gaps") or sum(counts.values()) < len(rows)
        elif column.kind in MEDIA:
            is_empty = any(
                cell is None or cell == "" for cell in scratch.chosen(column.media, rows)
            )
            found = {"gaps": kinds[name].get("gaps") or is_empty}
        else:
            found = {
                "gaps": kinds[name].get("gaps") or bool(np.isnan(column.values[:][rows]).any())
            }
        kinds[name] = kinds[name] | found
    shape = (len(kinds),)
    return replace(inputs, shape=shape, columns=[*kinds], kinds=kinds, salt=salt, tallies=tallies)


def _new_date(name: str, columns: Columns, inputs: InputFormat, time: str | None) -> Kind:
    # Further dates count from the fullest one, so that a start and an end give a duration.
    dated = [each for each, column in columns.items() if column.kind == "date"]
    known = [each for each in dated if each in (inputs.kinds or {})]
    if known:
        first = (inputs.kinds or {})[known[0]]["since"] or known[0]
    elif time in dated:
        first = time
    else:
        first = min(dated, key=lambda each: int(np.isnan(columns[each].values[:]).sum()))
    since = None if name == first else first
    return {"since": since, "is_time": name == time, "order": columns[name].order, "cycles": CYCLES}


def _hashed(text: str, salt: str = "") -> int:
    """Short enough to be exact as a float."""
    content = text.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(content, digest_size=6, key=salt.encode()).digest())


def new_salt() -> str:
    return secrets.token_hex(16)


def tally_key(value: str, salt: str) -> int:
    return _salted(_hashed(value), salt)


def _salted(cell: float, salt: str) -> int:
    """``cell`` is a category as `contents` has it."""
    return _hashed(str(int(cell)), salt)


def commonest(values: list[str], tally: Counter[int], salt: str) -> list[str]:
    """As many as may have an input, in their order."""
    if len(values) <= MOST_CATEGORIES:
        return values
    kept = set(sorted(values, key=lambda value: -tally[tally_key(value, salt)])[:MOST_CATEGORIES])
    return [value for value in values if value in kept]


def _categories(
    kind: Kind, tally: dict[int, int], counts: dict[str, int], salt: str, fewest_rows: int
) -> tuple[Kind, dict[int, int]]:
    """A value is counted under a salted hash, and gets its name once enough rows share it."""
    old = kind.get("values", [])
    hashes = {value: tally_key(value, salt) for value in (*old, *counts)}
    total = Counter(tally)
    for value in old:  # a run of format 1 has names and no counts
        total.setdefault(hashes[value], fewest_rows)
    total.update({hashes[value]: count for value, count in counts.items()})
    named = [*old, *(value for value in counts if total[hashes[value]] >= fewest_rows)]
    values = commonest(list(dict.fromkeys(named)), total, salt)
    found = {"values": values, "size": min(len(total), _LARGEST_SIZE)}
    return found, dict(total.most_common(_MOST_COUNTED))


def without(inputs: InputFormat, cells: Array, counts: dict[str, dict[str, int]]) -> InputFormat:
    """``cells`` are the `contents` of rows that go, and ``counts`` each category's rows left."""
    kinds, tallies = dict(inputs.kinds or {}), dict(inputs.tallies or {})
    for (name, kind), column in zip(list(kinds.items()), cells.T, strict=True):
        if "values" in kind:
            going = Counter(_salted(cell, inputs.salt or "") for cell in column[~np.isnan(column)])
            tallies[name] = dict(Counter(tallies.get(name, {})) - going)
            kinds[name] = kind | {"values": [v for v in kind["values"] if counts[name][v]]}
    return replace(inputs, kinds=kinds, tallies=tallies)


def _cells(column: Column, numbers: dict[str, int]) -> Callable[[Array | slice], Array]:
    """Gives those of some rows. ``numbers`` stand for the categories."""
    if column.names is not None:
        found: Array = np.array([*(numbers.get(name, np.nan) for name in column.names), np.nan])
        return lambda rows: found[column.values[rows]]
    if numbers:  # a column of words, as it was before it held numbers
        word = next(iter(numbers.values()))
        return lambda rows: np.where(np.isnan(column.values[rows]), word, np.nan)
    return lambda rows: column.values[rows]


def reader(inputs: InputFormat, columns: Columns) -> Callable[[Tensor], Tensor]:
    """Gives the raw form of some rows."""
    cells = [
        _cells(columns[name], {value: n for n, value in enumerate(kind.get("values", ()))})
        for name, kind in (inputs.kinds or {}).items()
    ]
    return lambda rows: torch.from_numpy(
        np.stack([each(rows.numpy()) for each in cells], dtype=np.float64).T
    )


def _contents_of(column: Column, kind: Kind) -> Callable[[slice], Array]:
    if column.kind == "text":
        return lambda rows: np.array(list(map(_hashed, column.media[rows])))
    if column.kind == "image":
        from camels_train.data import decoding

        return lambda rows: decoding.digests(column.media[rows])
    own = _cells(column, {value: _hashed(value) for value in column.names or () if value})
    words = None if column.names is not None else kind.get("words") or kind.get("values")

    def of_rows(rows: slice) -> Array:
        cells = own(rows)
        cells = np.where(np.isnan(cells), _hashed(words[0]), cells) if words else cells
        return (1000 * cells).round() if column.kind == "date" else cells

    return of_rows


def contents(columns: Columns, inputs: InputFormat | None) -> scratch.AnyArray:
    """What tells rows apart, in numbers that are the same in every stage."""
    kinds = (inputs and inputs.kinds) or {}
    parts = [_contents_of(column, kinds.get(name, {})) for name, column in columns.items()]
    found = scratch.empty((len(next(iter(columns.values())).values), len(parts)), np.float64)
    for rows in scratch.blocks(found.shape):
        found[rows] = np.stack([each(rows) for each in parts], axis=1, dtype=np.float64)
    return found
