"""Which reader takes what. No reader is imported here, since pandas and Pillow are slow to load."""

import itertools
import os
from pathlib import Path
from typing import Any

ARRAYS = {".npz", ".npy"}
IMAGES = {
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
# With the types that cannot be read. Their paths must be refused, and not be taken for texts.
_ALL_IMAGES = IMAGES | {".avif", ".dcm", ".heic", ".heif", ".jp2", ".jxl", ".svg"}
_TEXT = dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".data"], "csv")
_TEXT |= dict.fromkeys([".jsonl", ".ndjson"], "jsonl")
_TABLES = _TEXT | dict.fromkeys([".parquet", ".pq"], "parquet")
_TABLES |= dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], "excel")
COMPRESSED = {".gz", ".bz2", ".xz", ".zip"}
ALL = "a table (CSV, Excel, Parquet or JSON Lines), an .npz or a folder of images"


def table_format(path: Path) -> str | None:
    if path.suffix.lower() in COMPRESSED:
        inner = Path(path.stem).suffix.lower()
        return _TEXT.get(inner or ".csv")
    return _TABLES.get(path.suffix.lower())


def is_frame(data: Any) -> bool:
    return any(kind.__name__ == "DataFrame" for kind in type(data).__mro__)


def holds_frames(data: Any) -> bool:
    """Whether it is a data frame, a pair of one and its labels, or a list of tasks like those."""
    return is_frame(data) or (
        isinstance(data, tuple | list) and bool(data) and holds_frames(data[0])
    )


def first_of(column: Any) -> Any:
    """The first entry of a list or a one-dimensional array. For anything else it is None."""
    is_column = isinstance(column, list | tuple) or getattr(column, "ndim", 0) == 1
    return next(iter(column), None) if is_column else None


def are_images(column: Any) -> bool:
    """Whether it is a list of PIL images or of paths. Strings count if most name an image type."""
    first = first_of(column)
    if isinstance(first, str):
        suffixes = [Path(str(each)).suffix.lower() for each in itertools.islice(column, 1000)]
        return 2 * sum(suffix in _ALL_IMAGES for suffix in suffixes) > len(suffixes)
    return isinstance(first, os.PathLike) or type(first).__module__.startswith("PIL.")


def holds_images(data: Any) -> bool:
    """Whether it is a pair of a list of images and their labels."""
    return isinstance(data, tuple | list) and len(data) == 2 and are_images(data[0])
