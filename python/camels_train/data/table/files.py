"""A sheet from any of the formats that tables come in."""

import contextlib
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyarrow

from camels_train.data import folders, formats, labels
from camels_train.data.layouts import FOLDER_NAMES, Files
from camels_train.data.table import arrow, delimited, pieces, records, text_file
from camels_train.data.table.header import find
from camels_train.data.table.layout import Expected, drop_totals
from camels_train.data.table.sheet import Sheet
from camels_train.data.table.text_file import LongText, TextFile
from camels_train.errors import UserError
from camels_train.messages import counted, listed

_DAMAGE = (
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    pyarrow.ArrowException,
)
_WORKBOOK_SIGNATURES = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


@contextlib.contextmanager
def _refusing_damage(name: object, *further: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, *further, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(
            f"{name} is damaged, or not what its name says ({error!s:.200})."
        ) from error


def _is_a_table(sheet: Sheet, expected: Expected) -> bool:
    """Whether a .txt that is given to a model of text is a table, and not a text on each line."""
    if expected.has_no_header:
        if sheet.problems or expected.layout.label not in sheet.frame:
            return False
        return bool(sheet.frame[expected.layout.label].isin(expected.classes).any())
    names = [*expected.columns, *expected.labels]
    return len(sheet.header) > 1 and any(find(sheet.header, name) for name in names)


def _reader_of(file: TextFile, expected: Expected) -> Callable[[TextFile, Expected], Sheet]:
    """``file`` may be just the start of a long one."""
    suffix = formats.suffix_of(file.path)
    if suffix in formats.JSON or records.JSON_START.match(file.data):
        return records.of_json
    if records.FASTTEXT_START.match(file.data):
        return records.of_fasttext
    takes_text = expected.inputs and expected.inputs.text_column
    if not (expected.is_query and takes_text and suffix == ".txt"):
        return delimited.read
    if delimited.names_two_of(file, [*expected.columns, *expected.labels]):
        return delimited.read
    with contextlib.suppress(UserError):
        if _is_a_table(delimited.read(file, expected), expected):
            return delimited.read
    return records.one_text_per_line


def _of_long_text(text: LongText, expected: Expected) -> Sheet | None:
    """None for the formats whose lines cannot be read apart."""
    start = text.start()
    read = _reader_of(start, expected)
    if read is delimited.read:
        return drop_totals(pieces.read(partial(delimited.pieces, text), expected))
    if read is records.of_fasttext:  # where any one line may turn all labels into tags
        return None
    if read is records.of_json and not records.has_one_on_each_line(start):
        return None
    return pieces.read(lambda own: (partial(read, each, own) for each in text.pieces()), expected)


def _of_text(path: Path, expected: Expected) -> Sheet:
    encoding = expected.settings.encoding
    is_long = expected.streams and text_file.is_long(path)
    if is_long and (sheet := _of_long_text(LongText(path, encoding), expected)):
        return sheet
    file = TextFile.read(path, encoding)
    return _reader_of(file, expected)(file, expected)


def _of_file(path: Path, expected: Expected) -> Sheet:
    """By its content, where its suffix does not tell."""
    suffix, start = path.suffix.lower(), b""
    if suffix not in {".csv", ".tsv", *formats.COMPRESSED} and path.is_file():  # and not a pipe
        with path.open("rb") as file:
            start = file.read(8)
    if suffix in formats.SHARDS or (start.startswith(arrow.SIGNATURES) and not start.isalnum()):
        sheet = arrow.read(str(path), path.parent, [path], expected)
    elif suffix in formats.WORKBOOKS or start.startswith(_WORKBOOK_SIGNATURES):
        from python_calamine import CalamineError

        from camels_train.data.table import workbook

        with _refusing_damage(path, CalamineError):
            sheet = workbook.read(path, expected)
    else:
        sheet = _of_text(path, expected)
    sheet.folder = path.parent
    return sheet


def _of_metadata(files: Files, expected: Expected) -> Sheet:
    (path,) = files.paths
    sheet = _of_file(path, expected)
    if not (found := find(sheet.header, "file_name")):
        raise UserError(f"{path} has no column file_name. --label-column {FOLDER_NAMES} skips it.")
    names = sheet.text(found[0]).fillna("").str.strip().str.replace("\\", "/")
    images = names.map(path.parent.joinpath)
    is_own = images.map(lambda image: image.is_relative_to(files.folder))
    if path.parent != files.folder:  # it lists the images of the other splits too
        sheet.keep(is_own.to_numpy(bool))
    there = [
        each
        for each in folders.visible_files(files.folder)
        if each.suffix.lower() in formats.IMAGES
    ]
    if unlisted := sorted(set(there) - set(images)):
        count = counted(len(unlisted), "image")
        sheet.notes.append(f"Left out: {count} that it does not list, such as {unlisted[0]}.")
    has_label = expected.settings.label_column or any(
        find(sheet.header, n) for n in expected.labels
    )
    if (
        expected.adds_classes
        and not has_label
        and len({image.parent for image in images[is_own]}) > 1
    ):
        raise labels.NoLabels(
            f"{path} has no column named label, and the images' folders may be classes too. Give "
            f"--label-column {FOLDER_NAMES} for those, or one of: {listed(sheet.header)}."
        )
    return sheet


def read(source: Path | Files, expected: Expected) -> Sheet:
    with _refusing_damage(source):
        if isinstance(source, Path):
            return _of_file(source, expected)
        if source.kind == "metadata":
            return _of_metadata(source, expected)
        if source.kind == "texts":
            return records.of_text_files(source, expected)
        sheet = arrow.read(str(source), source.folder, source.paths, expected)
        sheet.folder = source.folder
        return sheet
