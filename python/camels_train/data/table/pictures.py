"""A table's column of images: the files themselves, PIL images, or paths."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from camels_train.data import formats, limits
from camels_train.data.table.layout import Expected
from camels_train.data.table.sheet import Sheet, is_text

NOT_FOUND = "paths of images that were not found; --image-root names their folder"
_SAMPLE = 20
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def _content(cell: Any) -> Any:
    """Bytes, a path, a PIL image, or None."""
    cell = formats.content_of(cell)
    if isinstance(cell, formats.Stored):
        return cell.read()
    if isinstance(cell, str | os.PathLike):
        return str(cell).strip().replace("\\", "/") or None
    return None if formats.is_missing(cell) else cell


def _sample(sheet: Sheet, column: str) -> list[Any]:
    cells = sheet.frame[column].dropna()
    contents = map(_content, cells.iloc[:: len(cells) // _SAMPLE + 1])
    return [each for each in contents if each is not None]


def _is_image(content: Any) -> bool:
    if isinstance(content, bytes):
        from camels_train import pixels

        return pixels.is_image(pixels.Embedded("", content))
    if isinstance(content, str):
        return not _URL.match(content) and os.path.splitext(content)[1].lower() in formats.IMAGES  # noqa: PTH122
    return formats.is_pil_image(content)


def holds_images(sheet: Sheet, column: str) -> bool:
    if not is_text(sheet.frame[column]):
        return False
    sample = _sample(sheet, column)
    return 2 * sum(map(_is_image, sample)) > len(sample)


def _roots(sheet: Sheet, expected: Expected) -> list[Path]:
    given = expected.settings.image_root
    return [*filter(None, [sheet.folder]), *([Path(given).expanduser()] if given else [])]


def _located(name: str, roots: list[Path]) -> Path:
    """A relative path starts from the first of those folders that has it."""
    paths = [root / name for root in roots] or [Path(name)]
    return next(filter(os.path.isfile, paths), paths[0])


def are_there(sheet: Sheet, column: str, expected: Expected) -> bool:
    """False for names of files that are only a record of where each row came from."""
    if expected.settings.image_root:
        return True
    roots = _roots(sheet, expected)
    sample = _sample(sheet, column)
    return any(not isinstance(c, str) or os.path.isfile(_located(c, roots)) for c in sample)  # noqa: PTH113


def parse(sheet: Sheet, column: str, expected: Expected) -> Iterator[Any]:
    """A `pixels.Picture` or None for each row. It opens no file, and notes faults at the end."""
    from camels_train import pixels

    limits.check(sheet.name, len(sheet.frame), limits.IMAGES, "images")
    roots = _roots(sheet, expected)
    allowed = [root.resolve() for root in roots]
    is_outside, is_lost, is_other = (np.zeros(len(sheet.frame), bool) for _ in range(3))
    for row, content in enumerate(map(_content, sheet.frame[column])):
        if isinstance(content, bytes):
            yield pixels.Embedded(f"in {sheet.place(row, column)}", content)
        elif isinstance(content, str) and "\0" not in content:
            path = _located(content, roots)
            target = Path(os.path.realpath(path))  # where any links and .. lead
            is_outside[row] = not any(map(target.is_relative_to, allowed))
            is_lost[row] = not is_outside[row] and not os.path.isfile(target)  # noqa: PTH113
            yield path
        elif formats.is_pil_image(content):
            pixels.load_if_tiff(content)
            yield content
        else:
            is_other[row] = content is not None
            yield None
    name_it = "Name the folder of the images in --image-root"
    where = "lies outside the table's folder" if sheet.folder else "is in no folder that was named"
    cells = sheet.frame[column].map(formats.content_of)
    paths = replace(sheet, frame=cells.to_frame())  # it shares the problems
    paths.fault(is_outside, column, f"{where}, and is not read", f"{name_it}.")
    paths.fault(is_lost, column, "is no file", f"{name_it}, or mend the cell.")
    sheet.fault(is_other, column, "is no image", "Mend it, or remove the row.")
