"""A sheet from Parquet and Arrow files, or from an object of Hugging Face's `datasets`.

pyarrow reads them all, so no script of a data set runs, and nothing is copied to a cache.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
from pyarrow import compute, ipc, parquet

from camels_train.data import labels, limits
from camels_train.data.table import frames, pieces, text_file
from camels_train.data.table.header import find
from camels_train.data.table.layout import Expected
from camels_train.data.table.sheet import Sheet
from camels_train.errors import UserError

# How the files begin: Parquet, an Arrow file, and an Arrow stream.
_PARQUET, _FILE, _STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
SIGNATURES = _PARQUET, _FILE, _STREAM
_ROWS_AT_ONCE = 1024
Features = dict[str, Any]  # as `datasets` describes the columns


def _features(path: Path, schema: pa.Schema) -> Features:
    try:
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        return dict(about.get("info", {}).get("features") or {})
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: the description of its columns is damaged ({error}).") from error


class _Size(NamedTuple):
    rows: int
    cells: int
    bytes: int


def _size(path: Path) -> _Size:
    """An Arrow file tells only its bytes."""
    with path.open("rb") as file:
        if file.read(8).startswith((_FILE, _STREAM)):
            return _Size(0, 0, path.stat().st_size)
        about = parquet.read_metadata(file)
    cells = about.num_rows * about.num_columns
    packed = sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups))
    return _Size(about.num_rows, cells, max(packed, 8 * cells))


def _tables(path: Path, rows: int | None) -> Iterator[pa.Table]:
    """The whole file, or else parts of about that many rows."""
    with path.open("rb") as file:
        start = file.read(8)
        file.seek(0)
        if not start.startswith((_FILE, _STREAM)):
            if rows is None:
                yield parquet.read_table(file)
                return
            opened = parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
            schema, batches = opened.schema_arrow, opened.iter_batches(rows, use_threads=False)
        elif start.startswith(_FILE):
            opened = ipc.open_file(file)
            schema = opened.schema
            batches = map(opened.get_batch, range(opened.num_record_batches))
        else:
            batches = ipc.open_stream(file)
            schema = batches.schema
        held, size = [], 0
        for batch in batches:
            held.append(batch)
            size += batch.nbytes
            if rows is not None and 2 * size > text_file.PIECE_BYTES:
                yield pa.Table.from_batches(held, schema)
                held, size = [], 0
        if held or rows is None:
            yield pa.Table.from_batches(held, schema)


def _class_names(feature: Any) -> list[str] | None:
    """Of a ClassLabel, or of a list of them."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return list(map(str, feature["names"]))
    return _class_names(feature.get("feature"))


def _stays_a_number(source: str, column: str, names: list[str], expected: Expected) -> bool:
    """A model may have learned the numbers, from a file that did not name them."""
    is_label, classes = any(find([column], name) for name in expected.labels), expected.classes
    known = ((expected.inputs and expected.inputs.kinds) or {}).get(column, {})
    if expected.is_stated_as_number(column) or known.get("kind") == "number":
        return True
    if not is_label or expected.settings.target == "regression":
        return is_label
    if not classes or not all(map(labels.is_number, classes)) or all(map(labels.is_number, names)):
        return False
    if expected.adds_classes:
        raise UserError(
            f"{source} names its classes, 0 as {names[0]!r} and so on, and the model's classes are "
            f"bare numbers. If each number means the same in both, give --number-columns {column}. "
            "If not, name the model's classes with `camels rename` first."
        )
    return True


def _decoded(cells: pa.Array, names: list[str], keeps_numbers: bool, place: str) -> pa.Array:
    """-1 stands for no label."""
    if pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type):
        values = _decoded(cells.values, names, keeps_numbers, place)
        found = type(cells).from_arrays(cells.offsets, values)
        return compute.if_else(cells.is_valid(), found, pa.scalar(None, found.type))
    if not pa.types.is_integer(cells.type):
        return cells
    numbers = compute.if_else(compute.less(cells, 0), pa.scalar(None, cells.type), cells)
    if (largest := compute.max(numbers).as_py() or 0) >= len(names):
        raise UserError(f"{place} has the class {largest}, and names only {len(names)}.")
    return numbers if keeps_numbers else pa.array(names, pa.string()).take(numbers)


def _joined(name: str, tables: list[pa.Table]) -> pa.Table:
    if not tables:
        raise UserError(f"{name} has no rows.")
    try:
        return pa.concat_tables(tables, promote_options="permissive") if tables[1:] else tables[0]
    except pa.ArrowException as error:
        raise UserError(f"The parts of {name} differ in their columns ({error}).") from error


def _to_sheet(
    name: str, parts: Sequence[tuple[pa.Table, Features]], expected: Expected, first: int = 1
) -> Sheet:
    tables, named = [], set()
    for table, features in parts:  # each may number its classes in its own way
        for place, column in enumerate(table.column_names):
            if names := _class_names(features.get(column)):
                keeps_numbers = _stays_a_number(name, column, names, expected)
                cells = table[place].combine_chunks()
                cells = _decoded(cells, names, keeps_numbers, f"{name}: the column {column!r}")
                table = table.set_column(place, column, cells).replace_schema_metadata()
                named |= set() if keeps_numbers else {column}
        tables.append(table)
    table = _joined(name, tables)
    frame = frames.with_plain_index(table.to_pandas(), first)
    sheet = frames.to_sheet(name, frame, expected)
    sheet.named = named
    # pandas makes floats of whole numbers that stand beside an empty cell.
    whole = {field.name for field in table.schema if pa.types.is_integer(field.type)}

    def as_written(column: str) -> pd.Series:
        return pd.Series(table[column].cast(pa.string()).to_pylist(), frame.index, "str")

    sheet.as_written = {
        position: partial(as_written, column)
        for position, (column, kind) in enumerate(frame.dtypes.items())
        if column in whole and kind == float  # noqa: E721
    }
    return sheet


def _with_its_range(table: pa.Table, first: int, count: int) -> pa.Table:
    """pandas saves an index of consecutive numbers only as a note, which a part would lose.

    The table starts at row ``first`` of a file of ``count`` rows, which is 0 if it is not known.
    """
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] and index["name"] not in table.column_names:
            numbers = range(index["start"], index["stop"], index["step"])
            own = numbers[first : first + len(table)]
            if len(own) == len(table) and count in (0, len(numbers)):
                table = table.add_column(0, str(index["name"]), pa.array(own, pa.int64()))
    return table


def _parts(
    folder: Path, paths: Sequence[Path], rows: int | None = None
) -> Iterator[tuple[pa.Table, Features]]:
    """Below ``folder``, a folder such as label=cat gives a column to the files in it."""
    for path in paths:
        done, count = 0, _size(path).rows
        for table in _tables(path, rows):
            features = _features(path, table.schema)
            table = _with_its_range(table, done, count)
            done += len(table)
            for part in path.parent.relative_to(folder).parts:
                column, _, value = map(unquote, part.partition("="))
                if value and column not in table.column_names:
                    cell = None if value == "__HIVE_DEFAULT_PARTITION__" else value
                    table = table.append_column(column, pa.array([cell] * len(table), pa.string()))
            yield table, features


def read(name: str, folder: Path, paths: Sequence[Path], expected: Expected) -> Sheet:
    size = _Size(*map(sum, zip(_Size(0, 0, 0), *map(_size, paths), strict=True)))
    if not expected.streams or size.bytes <= 2 * text_file.PIECE_BYTES:
        limits.check(name, size.cells, limits.CELLS, "cells")
        limits.check(name, size.bytes, limits.ARRAY_BYTES, "bytes")
        return _to_sheet(name, list(_parts(folder, paths)), expected)
    limits.check(name, size.rows, limits.ROWS, "rows", limits.IN_STAGES)
    limits.check(name, size.bytes, limits.STREAMED_BYTES, "bytes", limits.IN_STAGES)
    rows = max(size.rows * text_file.PIECE_BYTES // size.bytes, 1)

    def cut(own: Expected) -> Iterator[Callable[[], Sheet]]:
        first, columns = 1, None
        for table, features in _parts(folder, paths, rows):
            # Refuses shards that do not go together, as if they were joined.
            blank = table.schema.empty_table()
            columns = blank if columns is None else _joined(name, [columns, blank])
            yield partial(_to_sheet, name, [(table, features)], own, first)
            first += len(table)

    return pieces.read(cut, expected)


def of_dataset(name: str, dataset: Any, expected: Expected) -> Sheet:
    """In the Arrow format, `datasets` decodes no image, and so opens no path."""
    tables, cells = [], 0
    for table in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
        cells += table.num_rows * table.num_columns
        limits.check(name, cells, limits.CELLS, "cells or more")
        tables.append(table)
    features = dataset.features.to_dict() if dataset.features else {}
    return _to_sheet(name, [(_joined(name, tables), features)], expected)
