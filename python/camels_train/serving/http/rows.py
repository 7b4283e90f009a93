"""From a request's JSON to data for the readers.

Those take a string for a path wherever they can. So a client's string reaches them only as a cell
of a data frame, or as a text for a model of texts. A data frame has no folder, so no path in it is
read.
"""

import sys
from typing import Any, Literal

import numpy as np
import pandas as pd

from camels_train.config.serving import ServeSettings
from camels_train.data.inputs import Array, as_images
from camels_train.data.table.header import find
from camels_train.data.table.layout import Expected
from camels_train.data.targets import Tags
from camels_train.errors import UserError
from camels_train.messages import counted, listed
from camels_train.predictor import Predictor
from camels_train.serving.http import pictures
from camels_train.serving.http.bodies import TooLarge

Kind = Literal["texts", "records", "images", "arrays"]

_MOST_OTHER_COLUMNS, _LONGEST_KEY, _LONGEST_CELL = 1000, 1000, 10_000
_FORMS = {
    "texts": "all strings, or all objects",
    "records": "objects, with the model's columns as their keys",
    "images": "all image files in base64, or all arrays of pixels",
    "arrays": "arrays of numbers",
}


def kind_of(model: Predictor) -> Kind:
    inputs = model.inputs
    if inputs.text_column:
        return "texts"
    if inputs.columns:
        return "records"
    return "images" if inputs.takes_images else "arrays"


def unlabelled(inputs: list[Any], model: Predictor, limits: ServeSettings) -> Any:
    """Texts, a data frame, PIL images or an array."""
    if len(inputs) > limits.max_rows:
        raise TooLarge(limits.max_rows, "inputs", "--max-rows")
    kind, types = kind_of(model), set(map(type, inputs))
    if types <= {str, type(None)} and kind == "texts":
        return inputs
    if types == {str} and kind == "images":
        return pictures.decoded(
            {f"inputs[{n}]": x for n, x in enumerate(inputs)}, limits.max_pixels
        )
    if types == {dict} and kind in ("texts", "records"):
        return _frame(_with_images(inputs, model, limits), model)
    if types == {list} and kind in ("images", "arrays"):
        x = _array(inputs)
        if kind == "images" and x.ndim in (3, 4):
            height, width = as_images(x).shape[2:]
            pictures.check_sides(height, width, "inputs[0]")
        return x
    raise UserError(f"This model takes {kind}, so the inputs must be {_FORMS[kind]}.")


def labelled(
    inputs: list[Any],
    labels: list[Any] | None,
    model: Predictor,
    limits: ServeSettings,
    needs_labels: bool,
) -> Any:
    """A data frame, or a pair of inputs and labels. Without labels, as `unlabelled`."""
    x = unlabelled(inputs, model, limits)
    if labels is not None and len(labels) != len(inputs):
        raise UserError(
            f"There are {counted(len(inputs), 'input')} and {counted(len(labels), 'label')}."
        )
    if kind_of(model) in ("images", "arrays"):
        if labels is None and needs_labels:
            raise UserError("Give labels, one for each input.")
        return x if labels is None else (x, labels)

    frame = x if isinstance(x, pd.DataFrame) else pd.DataFrame({model.inputs.text_column: x})
    column = Expected(model.reading, model.inputs).labels[0]
    has_labels = bool(find(list(frame.columns), column))
    if labels is not None and has_labels:
        raise UserError(f"The labels are given twice: in labels, and under the key {column!r}.")
    if labels is not None:
        frame[column] = pd.Series(labels, dtype=object)
    elif needs_labels and not has_labels:
        raise UserError(f"Give labels, one for each input, or objects with the key {column!r}.")
    return frame


def _with_images(
    records: list[dict[str, Any]], model: Predictor, limits: ServeSettings
) -> list[dict[str, Any]]:
    """With PIL images in the place of their files."""
    names = model.inputs.image_columns
    places = [
        (row, key)
        for row, record in enumerate(records if names else ())
        for key, cell in record.items()
        if isinstance(cell, str) and find(names, key)
    ]
    texts = {f"inputs[{row}][{key!r}]": records[row][key] for row, key in places}
    for (row, key), image in zip(places, pictures.decoded(texts, limits.max_pixels), strict=True):
        records[row][key] = image
    return records


def _frame(records: list[dict[str, Any]], model: Predictor) -> pd.DataFrame:
    keys = records[0].keys()
    if not keys:
        raise UserError("inputs[0] has no keys.")
    most_keys = len(model.inputs.columns or ()) + _MOST_OTHER_COLUMNS
    if len(keys) > most_keys or max(map(len, keys)) > _LONGEST_KEY:
        raise UserError(
            f"An object may have {most_keys:,} keys, of up to {_LONGEST_KEY:,} characters."
        )
    label = Expected(model.reading, model.inputs).labels[0]
    of_tags = find(list(keys), label) if isinstance(model.target, Tags) else []
    for row, record in enumerate(records):
        if odd := record.keys() ^ keys:
            raise UserError(
                f"inputs[0] and inputs[{row}] differ in the keys {listed(sorted(odd))}. Give null "
                "for an empty cell."
            )
        for key, cell in record.items():
            for entry in cell if key in of_tags and isinstance(cell, list) else [cell]:
                if fault := _fault(entry, is_text=model.inputs.media.get(key) == "text"):
                    raise UserError(f"inputs[{row}][{key!r}] {fault}.")
    # As objects, since a long id beside a null would be rounded to a float.
    return pd.DataFrame(records, dtype=object)


def _fault(cell: Any, is_text: bool) -> str | None:
    if isinstance(cell, list | dict):
        return "must be a string, a number, true, false or null"
    if isinstance(cell, str) and len(cell) > _LONGEST_CELL and not is_text:
        return f"has over {_LONGEST_CELL:,} characters"
    if isinstance(cell, int | float) and not abs(cell) <= sys.float_info.max:
        return "is not a finite number. Give null for an empty cell"
    return None


def _array(rows: list[Any]) -> Array:
    fault = "The inputs must be arrays of one shape, which hold only numbers."
    try:
        cells = np.array(rows, dtype=object)  # NumPy would make every number a string beside one
        types = set(map(type, cells.ravel()))
        if types <= {int, float, bool}:
            return cells.astype(np.float64 if float in types else np.int64)
    except ValueError:
        raise UserError(fault) from None
    except OverflowError:
        raise UserError("The inputs hold a whole number that is too large.") from None
    raise UserError(fault)
