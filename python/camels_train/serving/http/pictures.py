"""Images from base64, with their size checked before any pixel is decoded."""

import base64
import io
import re

from PIL import Image, UnidentifiedImageError

from camels_train import pixels
from camels_train.errors import UserError
from camels_train.serving.http.bodies import TooLarge

_FORMATS = ["BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP"]
_DATA_URL = re.compile(r"^data:image/[\w.+-]+;base64,")
_MOST_ELONGATION = 100


def check_sides(height: int, width: int, place: str) -> None:
    """An encoder enlarges the shorter side to its own size, and the longer one with it."""
    if max(height, width) > _MOST_ELONGATION * min(height, width):
        raise UserError(
            f"{place} has {width} x {height} pixels. One side may be at most {_MOST_ELONGATION} "
            "times the other."
        )


def decoded(texts: list[str], most_pixels: int) -> list[Image.Image]:
    images: list[Image.Image] = []
    left = most_pixels
    too_large = TooLarge(most_pixels, "pixels", "--max-pixels")
    for row, text in enumerate(texts):
        place = f"inputs[{row}]"
        try:
            content = base64.b64decode("".join(_DATA_URL.sub("", text).split()), validate=True)
        except ValueError:
            raise UserError(
                f"{place} is not base64. Send an image file's bytes: no path or URL is opened."
            ) from None
        try:
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if (left := left - image.width * image.height) < 0:
                raise too_large
            _load(image, place)
        except (UserError, TooLarge):
            raise
        except Image.DecompressionBombError:
            raise too_large from None
        except UnidentifiedImageError:
            raise UserError(f"{place} is damaged, or none of {', '.join(_FORMATS)}.") from None
        except Exception as error:  # each decoder has its own types for a damaged file
            raise UserError(f"{place} is a damaged image ({error}).") from None
        images.append(image)
    return images


def _load(image: Image.Image, place: str) -> None:
    check_sides(image.height, image.width, place)
    # Pillow would keep the top byte alone, where the reader of files scales by the run's levels.
    if re.search(r"RGB[AX]?;16[BLN]", str(getattr(image, "tile", ""))):
        raise UserError(f"{place} has 16 bits for each colour, which only the commands can read.")
    pixels.load_if_tiff(image)
    image.load()
