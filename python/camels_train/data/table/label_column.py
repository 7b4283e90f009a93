"""A table's label column as classes, tags or amounts."""

import itertools

import numpy as np

from camels_train.data import labels, tags
from camels_train.data.inputs import Array
from camels_train.data.table.header import find
from camels_train.data.table.layout import Expected, names_in
from camels_train.data.table.sheet import Sheet, is_text
from camels_train.errors import UserError
from camels_train.messages import counted

_ROWS_TO_DOUBT = 10  # with fewer, one row of each class is a plausible start


def holds_lists(sheet: Sheet, column: str) -> bool:
    cells = sheet.frame[column]
    return bool(is_text(cells) and cells.dtype != "str" and any(map(tags.is_list, cells)))


def _tags(sheet: Sheet, column: str, expected: Expected) -> tags.TagLists:
    sheet.restore_spelling(column)
    cells, separator = sheet.frame[column].tolist(), expected.settings.tag_separator
    if holds_lists(sheet, column) or sheet.frame[column].isna().all():
        separator = ""  # so that an empty cell is no label, and not an empty list
    return tags.parse(
        cells, lambda row: f"{sheet.name}, {sheet.place(row, column)}", expected.classes, separator
    )


def _refuse_tags(sheet: Sheet, column: str, expected: Expected, are_classes: bool) -> None:
    """A list's printed form must not become a class."""
    source = f"{sheet.name}: the column {column!r}"
    if expected.settings.tag_separator:
        raise tags.AreTags(f"--tag-separator is for tags, and not for classes. {labels.FOR_TAGS}")
    if holds_lists(sheet, column):
        raise tags.AreTags(f"{source} holds lists of tags. {labels.FOR_TAGS}")
    if sheet.frame[column].dtype == object and sheet.frame[column].map(type).eq(dict).any():
        raise UserError(f"{source} holds objects, and a label must be a name, a number or a list.")
    if are_classes or not is_text(sheet.frame[column]):
        return
    cells = sheet.coded(column)[1].tolist()
    if set(cells).isdisjoint(expected.classes) and tags.are_printed_lists(cells):
        raise tags.AreTags(f"{source} holds lists of tags. {labels.FOR_TAGS}")
    if expected.for_fit:
        cells = [cell for cell in cells if not (sheet.mark == "," and labels.is_number(cell))]
        tags.refuse_joined(cells, (), source, "If not, give --target classes or regression.")


def _check_numbers_are_meant(
    sheet: Sheet, column: str, found: labels.Labels, expected: Expected
) -> None:
    """A ClassLabel loses its names when it is saved as CSV or JSON."""
    if not expected.layout.is_named or column in sheet.named:
        return
    is_stated = expected.is_stated_as_number(column)
    are_numbers = found.names and all(map(labels.is_number, found.names))
    if are_numbers and not is_stated and not any(map(labels.is_number, expected.classes)):
        sheet.problems.append(
            f"the column {column!r} has bare numbers, and the model's classes have names, such as "
            f"{expected.classes[0]!r}. Give the names. If the numbers are new classes, give "
            f"--number-columns {column}."
        )


def _classes(sheet: Sheet, column: str, expected: Expected) -> labels.Labels | None:
    are_classes = expected.are_classes or expected.layout.has_codes or column in sheet.named
    _refuse_tags(sheet, column, expected, are_classes)
    try:
        found = sheet.labels(column, expected.classes, are_classes)
    except UserError as error:
        for_fit = expected.for_fit
        if isinstance(error, labels.NotAClass) and for_fit and for_fit.may_be_a_number:
            raise
        sheet.problems.append(str(error))
        return None
    are_distinct = len(found.names) == (found.codes >= 0).sum() >= _ROWS_TO_DOUBT
    if are_distinct and expected.for_fit and not are_classes:
        sheet.problems.append(
            f"no value repeats in the label column {column!r}, so each row would be a class of its "
            f"own. If that is meant, give --target classes. {labels.FOR_AMOUNTS} --label-column "
            "names another column."
        )
    return found


def _are_withheld(found: labels.Labels | Array, expected: Expected) -> bool:
    """Published test splits have -1 or an empty list in every row."""
    if not isinstance(found, labels.Labels):
        return not expected.adds_classes and bool((found == -1).all())
    if found.names == ["-1"] and "-1" not in expected.classes:
        return not expected.adds_classes or {"0", "1"} <= set(expected.classes)
    return not found.names and not expected.adds_classes


def join_marks(sheet: Sheet, given: str) -> None:
    """--label-column a,b,c names a column of 0 and 1 for each tag. They become one of lists."""
    found = [find(sheet.header, name) for name in names_in(given)]
    if len(found) < 2 or not all(found) or find(sheet.header, given):
        return
    names = [each[0] for each in found]
    marks = np.stack([sheet.numbers(name, "Write 0 or 1.") for name in names], axis=1, dtype=float)
    for name, own in zip(names, marks.T, strict=True):
        sheet.fault(np.isfinite(own) & ~np.isin(own, (-1, 0, 1)), name, "is not 0 or 1", "Mend it.")
    has_label = [bool((row >= 0).any()) for row in marks]
    lists = (list(itertools.compress(names, row == 1)) for row in marks)
    cells = [
        each if is_labelled else None for each, is_labelled in zip(lists, has_label, strict=True)
    ]
    sheet.put(given, cells, instead_of=names)


def read(sheet: Sheet, column: str, expected: Expected) -> labels.Labels | Array | None:
    """Rows that have no label are left out of the sheet."""
    found: labels.Labels | Array | None
    if expected.settings.target == "regression":
        advice = "Mend it, or leave out --target regression."
        found = sheet.numbers(column, advice).astype(np.float64)
    elif expected.settings.target == "tags":
        found = _tags(sheet, column, expected)
    elif (found := _classes(sheet, column, expected)) is None:
        return None
    is_empty = found.codes < 0 if isinstance(found, labels.Labels) else np.isnan(found)
    if is_empty.all() and not sheet.problems:
        raise labels.NoLabels(f"{sheet.name}: the label column {column!r} has no values.")
    if _are_withheld(found, expected) and not sheet.problems:
        raise labels.NoLabels(f"{sheet.name}: the label column {column!r} has only -1, or no tags.")
    if is_empty.any() and not sheet.problems:
        first = f"{sheet.unit} {sheet.frame.index[is_empty.argmax()]}"
        rows = counted(int(is_empty.sum()), "row")
        advice = " A row without tags needs []." * isinstance(found, tags.TagLists)
        sheet.notes.append(f"Left out: {rows} without a label, the first at {first}.{advice}")
        sheet.keep(~is_empty)
        return read(sheet, column, expected)
    if isinstance(found, labels.Labels):
        _check_numbers_are_meant(sheet, column, found, expected)
    return found


def of_a_query(sheet: Sheet, column: str, expected: Expected) -> list[object] | Array | None:
    """Any row may lack its label."""
    classes, inputs = expected.classes, expected.inputs
    if (inputs and inputs.target) or expected.settings.target == "regression":
        return sheet.numbers(column, None)
    if expected.settings.target == "tags":
        return _tags(sheet, column, expected).of_each_sample()
    sheet.restore_spelling(column)
    codes, distinct = sheet.coded(column)
    names = labels.as_known(labels.class_names(distinct.tolist(), classes), classes)
    found: list[object] = np.array([*names, ""], object)[codes].tolist()
    return found
