"""Image files, and folders of them: train/CLASS/... with an optional test/CLASS/..."""

import math
import os
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from camels_train.config.settings import DataSettings
from camels_train.data import labels, limits
from camels_train.data.inputs import InputFormat
from camels_train.data.samples import Samples
from camels_train.data.source import Part, Query, Source
from camels_train.errors import UserError

SUFFIXES = {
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
# Some of Pillow's other decoders start programs.
_FORMATS = ["BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"]
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _refuse(error: OSError) -> None:
    raise error


def _files(folder: Path, skipped: list[Path]) -> list[Path]:
    found: list[Path] = []
    for root, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        above = {parent.resolve() for parent in (Path(root), *Path(root).parents)}
        folders[:] = sorted(
            name for name in filter(_is_visible, folders) if Path(root, name).resolve() not in above
        )
        for path in (Path(root, name) for name in sorted(filter(_is_visible, names))):
            (found if path.suffix.lower() in SUFFIXES else skipped).append(path)
        limits.check(folder, len(found), limits.IMAGES, "images")
    return found


def _decode(path: Path, shape: Sequence[int]) -> Tensor:
    from PIL import Image, ImageOps  # here, so that other data does not need it

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            limits.check(path, file.width * file.height, limits.PIXELS, "pixels")
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16 bits, which a plain conversion would clip
                image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
            if image.mode == "F":
                raise ValueError("floating-point pixels have no known range: use an .npz")
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            image = image.convert("RGB" if shape[0] == 3 else "L")
            pixels = np.array(image.resize((shape[2], shape[1])))
    except UserError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"Could not read the image {path} ({error}).") from error
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def _read(paths: Sequence[Path], inputs: InputFormat, keys: Tensor) -> Tensor:
    if inputs.dtype is not None:
        raise UserError(
            f"{paths[0]} is an image file, and the model was trained on tensors. Give it tensors "
            "that are prepared as those were."
        )
    if len(inputs.shape) != 3 or inputs.shape[0] not in (1, 3):
        raise UserError(f"{paths[0]} is an image, and the model takes inputs of {inputs.shape}.")
    images = torch.empty(len(keys), *inputs.shape, dtype=torch.uint8)
    for image, key in zip(images, keys.tolist(), strict=True):
        image.copy_(_decode(paths[key], inputs.shape))
    if inputs.as_bytes:
        return images
    # The model was trained on floats, whose brightest pixel need not have been white.
    white = 1 if inputs.scale <= 1 else 255 if 64 < inputs.scale <= 255 else inputs.scale
    return images * (white / 255)


def _list_classes(folder: Path, skipped: list[Path]) -> tuple[list[Path], labels.Labels]:
    paths = _files(folder, skipped)
    if not paths:
        raise UserError(f"{folder} must hold a folder of images for each class, and has none.")
    if loose := [path for path in paths if path.parent == folder]:
        raise UserError(f"{loose[0]} has no class: move it into a folder named after its class.")
    names = [labels.tidy(path.relative_to(folder).parts[0]) for path in paths]
    return paths, labels.Labels(names, lambda row: str(paths[row]))


def read(folder: Path, settings: DataSettings, inputs: InputFormat | None) -> Source:
    side = settings.image_size
    inputs = inputs or InputFormat((3, side, side), scale=255, as_bytes=True)
    entries = {e.name.lower(): e for e in sorted(folder.glob("*/")) if _is_visible(e.name)}
    if "train" not in entries:
        raise UserError(f"{folder} must hold train/CLASS/ folders of images, and has no train.")
    skipped: list[Path] = []
    listed = [_list_classes(entries[key], skipped) for key in ("train", "test") if key in entries]
    notes = [f"{e} is not used." for key, e in entries.items() if key not in ("train", "test")]
    if skipped:
        notes.append(
            f"Skipped {len(skipped):,} files of no known image type, such as {skipped[0]}."
        )
    filled = set(listed[0][1].names)
    for entry in sorted(entries["train"].glob("*/")):
        if _is_visible(entry.name) and labels.tidy(entry.name) not in filled:
            raise UserError(f"{entry} holds no images. Add some, or remove the folder.")

    size = sum(len(paths) for paths, _ in listed) * math.prod(inputs.shape)
    is_lazy = size * (1 if inputs.as_bytes else 4) > settings.image_cache * 2**20
    if is_lazy:
        notes.append("The images exceed --image-cache, so they are read as they are needed.")
    parts = []
    for paths, names in listed:
        keys, load = torch.arange(len(paths)), partial(_read, paths, inputs)
        parts.append(Part(keys, names, read=load) if is_lazy else Part(load(keys), names))
    test = parts[1] if parts[1:] else None
    return Source(str(folder), inputs, parts[0], test, notes, ("image_size", "image_cache"))


def read_query(path: Path, inputs: InputFormat, classes: Sequence[str]) -> Query:
    paths = _files(path, []) if path.is_dir() else [path]
    if not paths:
        raise UserError(f"{path} holds no images.")
    keys = torch.arange(len(paths))
    folders = [labels.tidy(file.parent.name) for file in paths]
    return Query(
        Samples(keys, keys, read=partial(_read, paths, inputs)),
        [str(file) for file in paths],
        folders if path.is_dir() and set(folders) <= set(classes) else None,
    )
