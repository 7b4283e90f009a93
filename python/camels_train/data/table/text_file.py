"""A text file that may be compressed, as bytes and as lines."""

import bz2
import gzip
import io
import itertools
import lzma
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from bs4 import UnicodeDammit

from camels_train.data import limits
from camels_train.errors import UserError

_ENCODINGS = ("utf-8", "utf-16", "utf-32", "cp1252")
_SAMPLE_BYTES = 2**22
_TO_SHRINK = "Save it as Parquet or as an .npz."


def _unzip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1:
            raise UserError(f"{path} must hold one file, and has {len(names)}. Unpack it.")
        limits.check(path, archive.getinfo(names[0]).file_size, limits.CSV_BYTES, "bytes")
        return archive.open(names[0])


_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _unzip,
}


class TextFile:
    def __init__(self, path: Path, encoding: str) -> None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise UserError(f"--encoding must name one, such as cp1251, got {encoding}.") from None
        self.path = path
        self.unpack = _UNPACKERS.get(path.suffix.lower())
        limits.check(path, path.stat().st_size, limits.CSV_BYTES, "bytes", _TO_SHRINK)
        self.encoding = encoding or self._usual_encoding()
        is_usual = encoding or self.encoding == "utf-8"
        self.notes = [] if is_usual else [f"Read as {self.encoding}. --encoding names another."]

    def _sample(self) -> bytes:
        """The first blocks that are not plain ASCII, which reads alike in every encoding."""
        sample = b""
        for block in itertools.filterfalse(bytes.isascii, self.blocks()):
            sample += block
            if len(sample) > _SAMPLE_BYTES and block[-2:].isascii():  # so as to cut no character
                break
        return sample or b" "

    def _usual_encoding(self) -> str:
        found = UnicodeDammit(self._sample(), user_encodings=["utf-8", "cp1252"]).original_encoding
        if found is None or not found.startswith(_ENCODINGS):
            raise UserError(
                f"{self.path} is not a text file in UTF-8, UTF-16 or Windows-1252. If it is text, "
                "give its --encoding."
            )
        return found

    def binary(self) -> BinaryIO:
        return self.unpack(self.path) if self.unpack else self.path.open("rb")

    def blocks(self) -> Iterator[bytes]:
        with self.binary() as file:
            while block := file.read(2**18):
                limits.check(self.path, file.tell(), limits.CSV_BYTES, "bytes or more", _TO_SHRINK)
                yield block

    def lines(self) -> Iterator[str]:
        with io.TextIOWrapper(self.binary(), self.encoding, newline="") as file:
            yield file.readline().removeprefix("\ufeff")
            yield from file
