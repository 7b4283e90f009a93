"""Which reader takes what. No reader is imported here, since pandas and Pillow are slow to load."""

import itertools
import os
from pathlib import Path
from typing import Any

ARRAYS = {".npz", ".npy"}
READABLE_IMAGES = {
    *(".apng", ".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpf", ".jpg"),
    *(".jpx", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
# Most of these pass for a TIFF, which holds a small preview or the sensor's bare values.
CAMERA_RAW = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".iiq", ".nef", ".nrw", ".orf", ".pef"),
    *(".raf", ".raw", ".rw2", ".sr2", ".srw", ".x3f"),
}
# With the types that cannot be read. They must be refused: not skipped, and not taken for texts.
IMAGES = {
    *READABLE_IMAGES,
    *CAMERA_RAW,
    *(".dcm", ".dds", ".dib", ".dicom", ".emf", ".eps", ".exr", ".fits", ".hdr", ".heic", ".heif"),
    *(".hif", ".icns", ".ico", ".jxl", ".jxr", ".pam", ".pcx", ".psd", ".qoi", ".ras", ".sgi"),
    *(".svg", ".svgz", ".tga", ".wmf", ".xbm", ".xcf", ".xpm"),
}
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
        return 2 * sum(suffix in IMAGES for suffix in suffixes) > len(suffixes)
    return isinstance(first, os.PathLike) or type(first).__module__.startswith("PIL.")


def holds_images(data: Any) -> bool:
    """Whether it is a pair of a list of images and their labels."""
    return isinstance(data, tuple | list) and len(data) == 2 and are_images(data[0])
