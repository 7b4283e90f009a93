"""Text files that are not delimited: JSON, fastText's lines, and texts by the line or the file."""

import functools
import json
import re
from typing import Any

import pandas as pd

from camels_train.data import folders, formats, labels
from camels_train.data.layouts import Files
from camels_train.data.table import frames
from camels_train.data.table.layout import Expected
from camels_train.data.table.sheet import Sheet
from camels_train.data.table.text_file import TextFile
from camels_train.errors import UserError
from camels_train.messages import counted, refuse

JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"')
_JSON_DOCUMENT = re.compile(rb"\s*(\[|\{\s*[\r\n])")  # and not a record on each line
FASTTEXT_START = re.compile(rb"\s*([^\r\n]*[ \t])?__label__")
_FASTTEXT_LABEL = re.compile(r"(?<![^\s,])__label__([^\s,]+)(\s*,)?")
_UNLABELLED = {"unsup", "unsupervised", "unlabeled", "unlabelled"}  # as names of folders


def has_one_on_each_line(start: TextFile) -> bool:
    """Of a JSON file, by its start."""
    return not _JSON_DOCUMENT.match(start.data) and b"\n" in start.data.strip()


def _records(file: TextFile, decoder: json.JSONDecoder) -> tuple[dict[int, Any], str]:
    """By their numbers, with what those count."""
    if _JSON_DOCUMENT.match(file.data) and not file.skipped:
        try:
            whole = decoder.decode(file.data.decode())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file.path} is not valid JSON ({error}).") from error
        if (inner := _records_in(whole)) is None:
            raise UserError(
                f"{file.path} must hold one array of records, or a record on each line."
            )
        return dict(enumerate(inner, start=1)), "record"
    records, problems = {}, []
    for number, line in file.numbered_lines():
        try:
            if line.strip():
                records[number] = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            problems.append(f"line {number} is not a JSON object ({getattr(error, 'msg', error)}).")
    refuse(file.path, problems)
    is_lines = file.skipped or formats.suffix_of(file.path) in (".jsonl", ".ndjson")
    is_whole = len(records) == 1 and not is_lines
    if is_whole and (inner := _records_in(*records.values())):
        return dict(enumerate(inner, start=1)), "record"
    return records, "line"


def _records_in(whole: Any) -> list[Any] | None:
    """Of an array, of {"data": [...]}, or of an object of columns as pandas writes it."""
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else None
    values = list(whole.values())
    if values and all(
        isinstance(each, dict) and each.keys() == values[0].keys() for each in values
    ):
        if all(map(str.isdigit, values[0])):
            return [{name: cells[row] for name, cells in whole.items()} for row in values[0]]
        return values  # records under their ids
    arrays = [each for each in values if isinstance(each, list) and each[1:]]
    arrays = [each for each in arrays if isinstance(each[0], dict)]
    return arrays[0] if len(arrays) == 1 else None


def of_json(file: TextFile, expected: Expected) -> Sheet:
    records, unit = _records(file, json.JSONDecoder())
    others = [number for number, record in records.items() if not isinstance(record, dict)]
    fault = "is not a JSON object (it is another kind of value)."
    refuse(file.path, [f"{unit} {number} {fault}" for number in others])
    frame = pd.json_normalize(list(records.values())).set_axis(list(records))
    sheet = frames.to_sheet(str(file.path), frame, expected, unit)
    sheet.notes, sheet.settings_read, sheet.omits_gaps = file.notes, ("encoding",), True

    @functools.cache
    def with_numbers_as_text() -> pd.DataFrame:
        again = _records(file, json.JSONDecoder(parse_int=str, parse_float=str))[0]
        return pd.json_normalize(list(again.values())).set_axis(frame.index)

    def as_written(position: int) -> pd.Series:
        return with_numbers_as_text().iloc[:, position]

    changed = (n for n, kind in enumerate(frame.dtypes) if kind in (float, object))
    sheet.as_written = {position: functools.partial(as_written, position) for position in changed}
    return sheet


def _labelled_texts(name: str, rows: dict[Any, Any], unit: str, expected: Expected) -> Sheet:
    """``rows`` has pairs of a text and a label. The columns get the names that are expected."""
    text = (expected.inputs and expected.inputs.text_column) or ""
    text = text or (expected.for_fit and expected.for_fit.text_column) or "text"
    frame = pd.DataFrame(list(rows.values()), list(rows), [text, expected.labels[0]])
    return Sheet(name, frame, unit, settings_read=("encoding",), named={expected.labels[0]})


def of_fasttext(file: TextFile, expected: Expected) -> Sheet:
    """If any line has several labels, they are tags."""
    lines = {number: line for number, line in enumerate(file.lines(), 1) if line.strip()}
    found = {n: [each[0] for each in _FASTTEXT_LABEL.findall(line)] for n, line in lines.items()}
    are_tags = any(len(set(each)) > 1 for each in found.values())
    rows = {
        n: (_FASTTEXT_LABEL.sub("", lines[n]), (own if are_tags else own[0]) if own else None)
        for n, own in found.items()
    }
    sheet = _labelled_texts(str(file.path), rows, "line", expected)
    sheet.notes = file.notes
    return sheet


def of_text_files(files: Files, expected: Expected) -> Sheet:
    """Each file is one text, and the folder that it lies under is its class."""
    rows, notes = {}, []
    for path in files.paths:
        file, inner = (
            TextFile.read(path, expected.settings.encoding),
            path.relative_to(files.folder),
        )
        has_class = len(inner.parts) > 1 and inner.parts[0].lower() not in _UNLABELLED
        text = "\n".join(line.rstrip("\r\n") for line in file.lines())  # however its lines end
        rows[str(inner)] = text, labels.tidy(inner.parts[0]) if has_class else None
        notes += file.notes
    if expected.adds_classes and not expected.are_classes:
        names = {label for _, label in rows.values() if label}
        folders.refuse_splits_as_classes(files.folder, sorted(names), expected.classes)
    sheet = _labelled_texts(str(files.folder), rows, "file", expected)
    sheet.notes = [f"{counted(notes.count(note), 'file')}: {note}" for note in sorted(set(notes))]
    return sheet


def one_text_per_line(file: TextFile, expected: Expected) -> Sheet:
    column = expected.inputs and expected.inputs.text_column
    texts = {number: line for number, line in file.numbered_lines() if line.strip()}
    refuse(file.path, [] if texts or file.skipped else ["it has no text."])
    frame = pd.DataFrame({column: pd.Series(texts, dtype="str")})
    return Sheet(str(file.path), frame, "line", notes=file.notes, settings_read=("encoding",))
