"""The text of a file, which may be compressed and in any of the usual encodings."""

import codecs
import copy
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from bs4 import UnicodeDammit

from camels_train.data import formats, limits
from camels_train.errors import UserError

_ENCODINGS = ("utf-8", "utf-16", "utf-32", "cp1252")
_TO_SHRINK = "Save it as Parquet or as an .npz."


def _unzip(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1:
            raise UserError(f"{path} must hold one file, and has {len(names)}. Unpack it.")
        limits.check(path, archive.getinfo(names[0]).file_size, limits.CSV_BYTES, "bytes")
        return archive.read(names[0])


def _read(path: Path) -> bytes:
    limits.check(path, path.stat().st_size, limits.CSV_BYTES, "bytes", _TO_SHRINK)
    if path.suffix.lower() not in formats.COMPRESSED:
        return path.read_bytes()
    if path.suffix.lower() == ".zip":
        return _unzip(path)
    import fsspec  # slow to import. pandas and pyarrow have no public call that opens all of these.

    with fsspec.filesystem("file").open(path.absolute(), compression="infer") as file:
        size = file.seek(limits.CSV_BYTES + 1)  # which stops at the end, and keeps nothing
        limits.check(path, size, limits.CSV_BYTES, "bytes or more", _TO_SHRINK)
        file.seek(0)
        content: bytes = file.read()
    return content


def _decode(path: Path, content: bytes, encoding: str) -> tuple[str, str]:
    """The text and its encoding."""
    if encoding or content in (b"", codecs.BOM_UTF8):
        try:
            return content.decode(encoding or "utf-8").removeprefix("\ufeff"), encoding or "utf-8"
        except LookupError:
            raise UserError(f"--encoding must name one, such as cp1251, got {encoding}.") from None
        except UnicodeError as error:
            raise UserError(f"{path} is not in that encoding ({error}). See --encoding.") from error
    found = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    encoding = found.original_encoding or ""
    if found.contains_replacement_characters or not encoding.startswith(_ENCODINGS):
        raise UserError(
            f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252. If it is text, give its "
            "--encoding."
        )
    return found.unicode_markup or "", encoding


class TextFile:
    """``data`` is the text as UTF-8, and ``is_plain`` says that it stands so on the disk."""

    def __init__(self, path: Path, encoding: str) -> None:
        content = _read(path)
        text, used = _decode(path, content, encoding)
        self.path = path
        self.data = content.removeprefix(codecs.BOM_UTF8) if used == "utf-8" else text.encode()
        self.is_plain = used == "utf-8" and path.suffix.lower() not in formats.COMPRESSED
        is_usual = encoding or used == "utf-8"
        self.notes = [] if is_usual else [f"Read as {used}. --encoding names another."]

    def with_data(self, data: bytes) -> "TextFile":
        changed = copy.copy(self)
        changed.data, changed.is_plain = data, False
        return changed

    def lines(self) -> Iterator[str]:
        return io.TextIOWrapper(io.BytesIO(self.data), "utf-8", newline="")
