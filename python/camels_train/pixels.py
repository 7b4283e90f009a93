"""Decoding image files to bytes of a given shape.

Worker processes import this, so it stands outside `data`, which would make them load torch.
"""

import contextlib
import io
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

Array = NDArray[Any]
Frame = Callable[[Image.Image], Array]  # gives bytes of shape (channels, height, width)

# Some of Pillow's other decoders start programs.
_FORMATS = ["AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"]
# How the files of some other types begin: HEIF, JPEG XL (in two forms), DICOM, Photoshop, OpenEXR.
_OTHER_TYPES = re.compile(
    rb".{4}ftyp(hei|hev|mif1|msf1|avi[fs])|\xff\x0a|.{4}JXL |.{128}DICM|8BPS|v/1\x01", re.DOTALL
)
# AVIF's decoder raises RuntimeError.
_DAMAGE = OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError
_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


@dataclass(frozen=True)
class Embedded:
    """An image file inside a table."""

    name: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.name


Picture = str | os.PathLike[str] | Image.Image | Embedded


class Range(NamedTuple):
    """Of the values in an image of more than 8 bits, without any lone hot or dead pixel."""

    low: float
    high: float
    is_whole: bool


@dataclass(frozen=True)
class Framing:
    """The plain way to bring an image to a given size."""

    height: int
    width: int
    crop: float | None = None  # the share kept of its largest central part; None stretches it all
    resample: str = "bicubic"

    def __call__(self, image: Image.Image) -> Array:
        box = None
        if self.crop is not None:
            scale = self.crop * min(image.width / self.width, image.height / self.height)
            left = max(image.width - scale * self.width, 0) / 2
            top = max(image.height - scale * self.height, 0) / 2
            box = left, top, image.width - left, image.height - top
        resample = Image.Resampling[self.resample.upper()]
        resized = image.resize((self.width, self.height), resample, box)
        return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)


def levels_for(ranges: Sequence[Range]) -> list[float]:
    """The value that is black, and the first beyond white. They differ by a power of two."""
    black = min(0, *(each.low for each in ranges))
    span = max(each.high for each in ranges) - black
    if all(each.is_whole for each in ranges):
        return [black, black + 2.0 ** max(int(span).bit_length(), 8)]
    return [black, black + 2.0 ** math.ceil(math.log2(span or 1))]


def _deep_colour(path: Picture, file: Image.Image) -> Array | None:
    """Pillow keeps the top byte of 16-bit colour. Told the other order, it gives the low one."""
    tiles = getattr(file, "tile", [])
    modes = [
        tile.args if isinstance(tile.args, str) else str((tile.args or [""])[0]) for tile in tiles
    ]
    if (
        isinstance(path, Image.Image)
        or not modes
        or modes[0][:-1] not in ("RGB;16", "RGBA;16", "RGBX;16")
    ):
        return None
    swapped = modes[0][:-1] + _OTHER_BYTE[modes[0][-1]]
    with _opened(path) as again:
        assert isinstance(again, ImageFile.ImageFile)
        again.tile = [
            tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:]))
            for tile in tiles
        ]
        high, low = (np.asarray(ImageOps.exif_transpose(image)) for image in (file, again))
    values: Array = high[..., :3].astype(np.uint16) << 8 | low[..., :3]
    return values


def _deep_grey(file: Image.Image) -> Array | None:
    if not file.mode.startswith(("I", "F")):
        return None
    values = np.asarray(ImageOps.exif_transpose(file))
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are not finite")
    # Pillow hands over a TIFF's unsigned 32 bits as signed ones.
    is_unsigned = getattr(file, "tag_v2", {}).get(339, (1,))[0] == 1 and file.format == "TIFF"
    return values.view(np.uint32) if file.mode == "I" and is_unsigned else values


def _as_bytes(values: Array, levels: Sequence[float] | None) -> tuple[Image.Image, Range]:
    flat = values.reshape(-1, *values.shape[2:])
    pairs = (flat[1:], flat[:-1]) if len(flat) > 1 else (flat, flat)
    low, high = np.maximum(*pairs).min().item(), np.minimum(*pairs).max().item()
    high = high if high > low else values.max().item()  # lone pixels are all that it shows
    own = Range(low, high, values.dtype.kind != "f")
    black, white = levels or levels_for([own])
    scaled = (values - np.float64(black)) * (256 / (white - black))
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8)), own


@contextlib.contextmanager
def _opened(picture: Picture, most_pixels: float = math.inf) -> Iterator[Image.Image]:
    def check_size(image: Image.Image) -> None:
        if (size := image.width * image.height) > most_pixels:
            raise ValueError(f"it has {size:,} pixels, and the limit is {most_pixels:,}")

    if isinstance(picture, Image.Image):
        check_size(picture)
        yield picture.copy()  # since it is turned upright in place
        return
    # Given a name, Pillow maps a plain TIFF into memory, which scrambles one with a quarter turn.
    with _as_file(picture) as file, Image.open(file, formats=_FORMATS) as image:
        check_size(image)
        _mend_byte_order(image)
        yield loaded(image, file) if image.format in ("JPEG", "MPO") else image


def _as_file(picture: str | os.PathLike[str] | Embedded) -> BinaryIO:
    return (
        io.BytesIO(picture.content) if isinstance(picture, Embedded) else Path(picture).open("rb")
    )


def loaded(image: Image.Image, file: BinaryIO) -> Image.Image:
    """With its pixels read from ``file``, even if it is a JPEG that lacks only its end marker.

    With a marker added, any JPEG that was cut off decodes. One that has all its data also ignores
    what is put before that marker.
    """
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise
        file.seek(0)
        content = file.read().removesuffix(b"\xff")
        ended, padded = (
            Image.open(io.BytesIO(content + filler + b"\xff\xd9"), formats=["JPEG"])
            for filler in (b"", bytes(range(101, 229)))
        )
        if ended.tobytes() != padded.tobytes():
            raise
        return ended
    return image


def _mend_byte_order(image: ImageFile.ImageFile) -> None:
    """libtiff gives values in this machine's order, and Pillow would swap some of them again."""
    for place, tile in enumerate(image.tile):
        if tile.codec_name == "libtiff" and isinstance(tile.args, tuple):
            mode, *rest = tile.args
            image.tile[place] = tile._replace(args=(_NATIVE_ORDER.get(mode, mode), *rest))


def load_if_tiff(image: Image.Image) -> None:
    """Reads a TIFF that the user has opened, with its name hidden for the reason in `_opened`."""
    if isinstance(image, ImageFile.ImageFile) and image.format == "TIFF":
        name, image.filename = image.filename, ""
        _mend_byte_order(image)
        with contextlib.suppress(*_DAMAGE):  # which `decode` will report
            image.load()
        image.filename = name


def is_image(path: Path | Embedded) -> bool:
    """By the file's content, and whether or not it can be decoded."""
    with _as_file(path) as file:
        if _OTHER_TYPES.match(start := file.read(256)):
            return True
    try:
        with _as_file(path) as file, Image.open(file, formats=_FORMATS):
            return True
    except UnidentifiedImageError:
        return False
    except _DAMAGE:
        return not start.isascii()  # a text may well begin as a PPM does


def _decode(
    path: Picture, channels: int, levels: Sequence[float] | None, most_pixels: int, frame: Frame
) -> tuple[Array, Range | None]:
    with _opened(path, most_pixels) as file:
        values = _deep_colour(path, file) if file.mode.startswith("RGB") else _deep_grey(file)
        ImageOps.exif_transpose(file, in_place=True)
        image, own = (file, None) if values is None else _as_bytes(values, levels)
        if own and file.mode == "RGBA":
            image.putalpha(file.getchannel("A"))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        mode = "RGB" if channels == 3 else "L"
        return frame(image if image.mode == mode else image.convert(mode)), own


def decode(
    paths: Sequence[Picture],
    shape: Sequence[int],
    levels: Sequence[float] | None,
    most_pixels: int,
    frame: Frame,
) -> tuple[Array, list[Range | str | None]]:
    """The images, and for each its range if it is deep, or why it could not be read.

    Without ``levels``, a deep image is scaled by its own range.
    """
    images = np.zeros((len(paths), *shape), np.uint8)
    remarks: list[Range | str | None] = [None] * len(paths)
    for row, path in enumerate(paths):
        try:
            images[row], remarks[row] = _decode(path, shape[0], levels, most_pixels, frame)
        except UnidentifiedImageError:
            remarks[row] = (
                f"could not read the image {path} (it is damaged, or none of "
                f"{', '.join(_FORMATS)}). Convert it, or remove it."
            )
        except _DAMAGE as error:
            remarks[row] = f"could not read the image {path} ({error})."
    return images, remarks
