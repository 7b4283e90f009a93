"""A folder of images: train/CLASS/... and test/CLASS/..."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from camels_train.data.dataset import Dataset, Samples
from camels_train.errors import UserError

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SIDE = 32


def _is_visible(path: Path) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for entry in sorted(folder.glob("*/")):
        for path in sorted(entry.rglob("*")):
            if path.suffix.lower() in _SUFFIXES and _is_visible(path.relative_to(folder)):
                found.setdefault(entry.name, []).append(path)
    if not found:
        raise UserError(f"{folder} must hold a folder of images for each class, and has none.")
    return found


def _read(path: Path) -> torch.Tensor:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # which a plain conversion would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = np.array(image.convert("RGB").resize((SIDE, SIDE)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Could not read the image {path} ({error}).") from error
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _samples(files: dict[str, list[Path]]) -> Samples:
    images = torch.stack([_read(path) for paths in files.values() for path in paths])
    counts = torch.tensor([len(paths) for paths in files.values()])
    return Samples(images, torch.arange(len(files)).repeat_interleave(counts))


def load(folder: Path) -> Dataset:
    train, test = (_files_by_class(folder / part) for part in ("train", "test"))
    if unmatched := sorted(train.keys() ^ test.keys()):
        raise UserError(
            f"{folder / 'train'} and {folder / 'test'} must have the same classes, but only one "
            f"has {', '.join(unmatched)}."
        )
    return Dataset(_samples(train), _samples(test), list(train), input_scale=255)
