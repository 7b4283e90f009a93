"""The text of a file, which may be compressed and in any of the usual encodings."""

import codecs
import contextlib
import io
import zipfile
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from bs4 import UnicodeDammit

from camels_train.data import formats, limits
from camels_train.errors import UserError

_ENCODINGS = ("utf-8", "utf-16", "utf-32", "cp1252")
_TO_SHRINK = "Save it as Parquet or as an .npz."
PIECE_BYTES = 2**22
_ZEROS = bytes(4)  # which any encoding can read, so that only its name is checked


@contextlib.contextmanager
def _unzipped(path: Path) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1:
            raise UserError(f"{path} must hold one file, and has {len(names)}. Unpack it.")
        with archive.open(names[0]) as file:
            yield file


def _opened(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    if path.suffix.lower() not in formats.COMPRESSED:
        return path.open("rb")
    if path.suffix.lower() == ".zip":
        return _unzipped(path)
    import fsspec  # slow to import. pandas and pyarrow have no public call that opens all of these.

    file: IO[bytes] = fsspec.filesystem("file").open(path.absolute(), compression="infer")
    return file


def _size(path: Path, most: int) -> int:
    """Unpacked. Counting stops above ``most``."""
    if path.suffix.lower() not in formats.COMPRESSED:
        return path.stat().st_size
    if path.suffix.lower() == ".zip":
        return limits.unpacked_size(path)
    with _opened(path) as file:
        return file.seek(most + 1)  # which stops at the end, and keeps nothing


def _read(path: Path) -> bytes:
    unit = "bytes or more" if path.suffix.lower() in formats.COMPRESSED else "bytes"
    limits.check(path, _size(path, limits.CSV_BYTES), limits.CSV_BYTES, unit, _TO_SHRINK)
    with _opened(path) as file:
        return file.read()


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


def _notes(given: str, used: str) -> list[str]:
    return [] if given or used == "utf-8" else [f"Read as {used}. --encoding names another."]


@dataclass(frozen=True)
class TextFile:
    path: Path
    data: bytes  # the text as UTF-8
    notes: list[str]
    is_plain: bool = False  # whether it stands so on the disk
    skipped: int = 0  # for a piece of a long file: the lines that it lacks above its own rows

    @classmethod
    def read(cls, path: Path, encoding: str) -> "TextFile":
        content = _read(path)
        text, used = _decode(path, content, encoding)
        data = content.removeprefix(codecs.BOM_UTF8) if used == "utf-8" else text.encode()
        is_plain = used == "utf-8" and path.suffix.lower() not in formats.COMPRESSED
        return cls(path, data, _notes(encoding, used), is_plain)

    def with_data(self, data: bytes) -> "TextFile":
        return replace(self, data=data, is_plain=False)

    def lines(self) -> Iterator[str]:
        return io.TextIOWrapper(io.BytesIO(self.data), "utf-8", newline="")

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(self.lines(), self.skipped + 1)


def is_long(path: Path) -> bool:
    return path.is_file() and _size(path, 2 * PIECE_BYTES) > 2 * PIECE_BYTES


class LongText:
    """A file that is read in pieces of whole lines, as often as need be."""

    def __init__(self, path: Path, encoding: str) -> None:
        limits.check(path, path.stat().st_size, limits.STREAMED_BYTES, "bytes", limits.IN_STAGES)
        self._path = path
        self._encoding = _decode(path, _ZEROS if encoding else _telling_part(path), encoding)[1]
        self._notes = _notes(encoding, self._encoding)

    def start(self) -> TextFile:
        with contextlib.closing(self.pieces()) as pieces:
            return next(pieces)

    def pieces(
        self, header: int = 0, completed: Callable[[bytes, Iterator[bytes]], bytes] | None = None
    ) -> Generator[TextFile, None, None]:
        """Each starts with the file's first ``header`` lines. ``completed`` may add lines."""
        with _opened(self._path) as raw, io.TextIOWrapper(raw, self._encoding, newline="") as file:
            try:
                top = "".join(file.readline() for _ in range(header))
                skipped = 0
                while text := file.read(PIECE_BYTES) + file.readline(limits.CSV_BYTES):
                    data = (top + text).removeprefix("\ufeff").encode()
                    if completed:
                        data = completed(data, map(str.encode, iter(file.readline, "")))
                    yield TextFile(self._path, data, self._notes, skipped=skipped)
                    skipped += data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n") - header
            except UnicodeError as error:
                raise UserError(
                    f"{self._path} is not all in {self._encoding} ({error}). See --encoding."
                ) from error


def _telling_part(path: Path) -> bytes:
    """The first that is not ASCII, since that is what shows the encoding."""
    with _opened(path) as file:
        if (start := file.read(4)).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\0")):
            return start
        while part := start + file.read(PIECE_BYTES) + file.readline(PIECE_BYTES):
            if not part.isascii():
                return part
            start = b""
    return b""
