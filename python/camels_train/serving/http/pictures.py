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


def decoded(texts: dict[str, str], most_pixels: int) -> list[Image.Image]:
    """``texts`` has each under its place in the request."""
    images: list[Image.Image] = []
    left = most_pixels
    too_large = TooLarge(most_pixels, "pixels", "--max-pixels")
    for place, text in texts.items():
        try:
            content = base64.b64decode("".join(_DATA_URL.sub("", text).split()), validate=True)
        except ValueError:
            raise UserError(
                f"{place} is not base64. Send an image file's bytes: no path or URL is opened."
            ) from None
        try:
            image = Image.open(file := io.BytesIO(content), formats=_FORMATS)
            if (left := left - image.width * image.height) < 0:
                raise too_large
            images.append(_loaded(image, file, place))
        except (UserError, TooLarge):
            raise
        except Image.DecompressionBombError:
            raise too_large from None
        except UnidentifiedImageError:
            raise UserError(f"{place} is damaged, or none of {', '.join(_FORMATS)}.") from None
        except Exception as error:  # each decoder has its own types for a damaged file
            raise UserError(f"{place} is a damaged image ({error}).") from None
    return images


def _loaded(image: Image.Image, file: io.BytesIO, place: str) -> Image.Image:
    check_sides(image.height, image.width, place)
    # Pillow would keep the top byte alone, where the reader of files scales by the run's levels.
    if re.search(r"RGB[AX]?;16[BLN]", str(getattr(image, "tile", ""))):
        raise UserError(f"{place} has 16 bits for each colour, which only the commands can read.")
    pixels.load_if_tiff(image)
    return pixels.loaded(image, file)
