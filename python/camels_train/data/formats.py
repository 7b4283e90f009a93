"""Which reader takes what. No reader is imported here, since pandas and Pillow are slow to load."""

import itertools
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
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
JSON = {".json", ".jsonl", ".ndjson"}
SHARDS = {".parquet", ".pq", ".arrow", ".feather"}
WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
# A file under any other suffix is a table too. In a folder, only these are looked for.
OF_LABELS = {".csv", ".tsv", ".jsonl", *SHARDS, *WORKBOOKS}  # that may list a folder's images
TABLES = {".tab", ".txt", ".data", *JSON, *OF_LABELS}
COMPRESSED = {".gz", ".bz2", ".xz", ".zip"}
ALL = "a table, an .npz or the folder of a data set"


def suffix_of(path: Path) -> str:
    """Without that of its compression."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def _is_of_datasets(data: Any, *names: str) -> bool:
    kinds = type(data).__mro__
    return any(each.__module__.startswith("datasets.") and each.__name__ in names for each in kinds)


def is_dataset(data: Any) -> bool:
    """Whether it is one split of Hugging Face's `datasets`."""
    return _is_of_datasets(data, "Dataset", "IterableDataset")


def is_a_column(data: Any) -> bool:
    return _is_of_datasets(data, "Column")


def has_splits(data: Any) -> bool:
    return _is_of_datasets(data, "DatasetDict", "IterableDatasetDict")


def is_frame(data: Any) -> bool:
    return any(kind.__name__ == "DataFrame" for kind in type(data).__mro__)


def is_table(data: Any) -> bool:
    """Whether it is an object with named columns."""
    return is_frame(data) or is_dataset(data) or has_splits(data)


def holds_frames(data: Any) -> bool:
    """Whether it is a data frame, a pair of one and its labels, or a list of tasks like those."""
    return is_frame(data) or (
        isinstance(data, tuple | list) and bool(data) and holds_frames(data[0])
    )


def is_missing(cell: Any) -> bool:
    """Whether it is None, NaN or pandas' NA."""
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return cell is None or is_nan or type(cell).__name__ == "NAType"


def first_of(column: Any) -> Any:
    """The first entry that is not missing, of a list or a one-dimensional array. Else None."""
    is_column = isinstance(column, list | tuple) or getattr(column, "ndim", 0) == 1
    return next((cell for cell in column if not is_missing(cell)), None) if is_column else None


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


@dataclass(frozen=True)
class Stored:
    """The bytes of a table's cell, which are read when they are needed."""

    read: Callable[[], bytes]


def content_of(cell: Any) -> Any:
    """`datasets` stores an image as its bytes and its path."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell


def is_pil_image(cell: object) -> bool:
    """Without importing Pillow."""
    library = sys.modules.get("PIL.Image")
    return library is not None and isinstance(cell, library.Image)
