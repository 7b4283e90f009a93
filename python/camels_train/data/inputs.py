"""The form that a run's inputs take. It is stored, so that later data is read the same way."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from camels_train.data import scratch
from camels_train.data.scratch import AnyArray
from camels_train.errors import UserError
from camels_train.messages import listed

Array = NDArray[Any]

# A feature that is nearly always the same would otherwise give its rare values a huge size.
MOST_DEVIATIONS = 8
DAY = 86_400.0  # in seconds, as dates are held
CYCLES = DAY, 7 * DAY, 365.2425 * DAY
_MOST_BRIGHTENING = 16  # more is a mix of units, such as 0 to 1 with 0 to 255
_OVERSHOOT, _UNDERSHOOT = 1.25, 0.25  # that resizing may leave beyond black and white
LEAST_EMBEDDING = 128  # columns of an array, for it to be taken for embeddings
_ROUNDING = 0.02  # of a unit row's length
MEDIA = ("text", "image")  # the kinds of column that go through an encoder
FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class InputFormat:
    shape: tuple[int, ...]  # (features,) or (channels, height, width)
    scale: float = 1.0  # the model divides its inputs by this
    as_bytes: bool = False  # whether inputs are held as uint8, and not float32
    columns: list[str] | None = None
    # Features are held as (x - centre) / spread.
    centre: list[float] | None = None
    spread: list[float] | None = None
    dtype: str | None = None  # of tensors from Python, which are held as they were given
    # For each column of a table, how its cells are read. See `table.features`.
    kinds: dict[str, dict[str, Any]] | None = None
    layout: dict[str, Any] | None = None  # of the first table: a `table.layout.Layout`
    # Black and white in images of over 8 bits, or None until such an image has been learned.
    levels: list[float] | None = field(default_factory=lambda: [0.0, 65536.0])
    target: list[float] | None = None  # the centre and the spread of a numeric target
    # How an image file is brought to `shape`: a `pixels.Framing`.
    crop: float | None = None
    resample: str = "bicubic"
    is_black_to_white: bool = False  # whether pixels must run from 0 to `scale`
    # Whether numbers are held unscaled, as for `camels fit`. See `table.raw`.
    is_raw: bool = False
    # Columns that were left out as "empty" or like "names". A later stage may make them inputs.
    waiting: dict[str, str] | None = None
    # For each column of categories, the rows of each value under its hash with that salt.
    tallies: dict[str, dict[int, int]] | None = None
    salt: str | None = None

    is_lazy: ClassVar[bool] = False  # whether held inputs are so large that they are made on use

    @classmethod
    def of_images(cls, height: int, width: int, **framing: Any) -> "InputFormat":
        return cls((3, height, width), scale=255, as_bytes=True, levels=None, **framing)

    @classmethod
    def for_a_head(cls, x: AnyArray) -> "InputFormat":
        """Images are left to their encoder, and numbers are raw unless they are unit rows."""
        if x.ndim > 2:
            return cls(as_images(x[:1]).shape[1:])
        lengths = np.linalg.norm(x[:: len(x) // 1000 + 1].astype(np.float64), axis=1)
        are_unit = lengths.any() and ((lengths == 0) | (np.abs(lengths - 1) < _ROUNDING)).all()
        return cls(x.shape[1:], is_raw=not (x.shape[1] >= LEAST_EMBEDDING and are_unit))

    @classmethod
    def fit(cls, x: Array) -> "InputFormat":
        if x.ndim == 2:
            centre, spread = centre_and_spread(x)
            return cls(x.shape[1:], centre=centre.tolist(), spread=spread.tolist())
        largest = max(abs(float(x.min())), abs(float(x.max())))
        return cls(as_images(x).shape[1:], largest or 1.0, as_bytes=x.dtype == np.uint8)

    @classmethod
    def as_given(cls, x: Array, for_own_model: bool) -> "InputFormat":
        """A user's model may want integers. Ours take bytes as pixels, and the rest as floats."""
        if x.dtype.kind in "bui" and for_own_model:
            return cls(x.shape[1:], dtype=x.dtype.name)
        if x.dtype == np.uint8:
            return cls(x.shape[1:], scale=255, dtype="uint8")
        return cls(x.shape[1:], dtype="float32")

    @cached_property
    def _rooms(self) -> dict[int, int]:
        """For each place that holds a category's number, the inputs that it becomes."""
        kinds = enumerate((self.kinds or {}).values())
        return {place: kind["room"] for place, kind in kinds if "room" in kind}

    @cached_property
    def media(self) -> dict[str, str]:
        """The columns that go through an encoder, with their kinds. They are the first ones."""
        kinds = (self.kinds or {}).items()
        return {name: kind["kind"] for name, kind in kinds if kind["kind"] in MEDIA}

    @property
    def image_columns(self) -> list[str]:
        return [name for name, kind in self.media.items() if kind == "image"]

    @property
    def is_joined(self) -> bool:
        """Whether a text or an image is one of several inputs."""
        return bool(self.media) and len(self.kinds or ()) > 1

    @property
    def text_column(self) -> str | None:
        """If that is the whole input."""
        texts = (name for name, kind in self.media.items() if kind == "text")
        return None if self.is_joined else next(texts, None)

    @property
    def takes_images(self) -> bool:
        """As the whole input."""
        return len(self.shape) == 3 and self.dtype is None

    def needs_its_table(self, fault: str) -> str:
        """The message for one input, where joined ones are needed."""
        return (
            f"{fault}, and the model takes a table with the columns {listed(self.columns or ())}. "
            "For a model of one column, fit it with --text-column or --ignore-columns."
        )

    @cached_property
    def plain(self) -> "InputFormat":
        """Of the columns that need no encoder."""
        kinds = {name: kind for name, kind in (self.kinds or {}).items() if name not in self.media}
        return replace(self, shape=(len(kinds),), columns=list(kinds), kinds=kinds)

    def with_plain(self, plain: "InputFormat") -> "InputFormat":
        """The inverse of `plain`."""
        kinds = {name: (self.kinds or {})[name] for name in self.media} | (plain.kinds or {})
        return replace(plain, shape=(len(kinds),), columns=list(kinds), kinds=kinds)

    def described_columns(self) -> list[dict[str, Any]]:
        """As an exported model lists them."""
        found = []
        for name in self.columns or ():
            kind = (self.kinds or {}).get(name, {"kind": "number"})
            found.append({"name": name} | {k: kind[k] for k in ("kind", "values") if k in kind})
        return found

    @property
    def has_categories(self) -> bool:
        return any(kind["kind"] == "category" for kind in (self.kinds or {}).values())

    @property
    def needs_a_table(self) -> bool:
        """Whether an array of numbers cannot stand for its columns."""
        has_words = any(kind["kind"] in ("date", *MEDIA) for kind in (self.kinds or {}).values())
        return bool(self.columns) and (
            self.has_categories or has_words or self.shape != (len(self.columns or ()),)
        )

    @property
    def scaled_shape(self) -> tuple[int, ...]:
        extra = sum(room - 1 for room in self._rooms.values())
        return (self.shape[0] + extra, *self.shape[1:])

    def scaled(self, x: Tensor) -> Tensor:
        """What the encoder gets for inputs that are held in this format. It may change them."""
        if self._rooms:
            parts, start = [], 0
            for place, room in self._rooms.items():
                one_hot = x[:, place, None] == torch.arange(room, device=x.device)
                parts += [x[:, start:place], one_hot.to(x.dtype)]
                start = place + 1
            return torch.cat([*parts, x[:, start:]], dim=1)
        return x.clone() if self.dtype and self.scale == 1 else x / self.scale

    def own_framing(self) -> Callable[[Any], Array] | None:
        """What brings a PIL image to `shape`, if `crop` and `resample` do not."""
        return None

    def reader(self, x: AnyArray, source: str) -> Callable[[Tensor], Tensor]:
        """Checks all of ``x`` now, and gives a function from row numbers to held inputs."""
        if not is_large(x):
            return partial(rows_of, self.convert(np.asarray(x), source))
        _check_in_blocks(x, lambda block: self.convert(block, source))
        return lambda rows: self.convert(x[rows.numpy()], source)

    def convert(self, x: Array, source: str) -> Tensor:
        """Values as a user has them, in the form that the model and its memory take."""
        if self.dtype is not None:
            return self._unchanged(x, source)
        if self.needs_a_table:
            raise UserError(
                f"{source} is an array, and the model takes a table with the columns "
                f"{listed(self.columns or ())}."
            )
        check_numbers(x, source)
        shaped = as_images(x) if x.ndim > 2 and x.shape[1:] != self.shape else x
        is_flat = x.ndim == 2 and x.shape[1] == math.prod(self.shape)
        if shaped.shape[1:] != self.shape and not is_flat:
            raise UserError(
                f"{source} has samples of shape {x.shape[1:]}, and the model takes {self.shape}."
            )
        shaped = shaped.reshape(len(x), *self.shape)
        if self.centre is not None:
            shaped = (shaped - np.array(self.centre)) / np.array(self.spread)
        if self.is_black_to_white and not self.as_bytes:
            _check_black_to_white(x, source, self.scale)
        if self.as_bytes and x.dtype != np.uint8:
            fault = "is not a whole number from 0 to 255, as the model's pixels are"
            _refuse_first((x < 0) | (x > 255) | (x != x.round()), x, source, fault)
        elif len(self.shape) == 3 and not self.as_bytes:
            fault = f"is far beyond the training images, whose largest value is {self.scale:g}"
            _refuse_first(np.abs(x) > np.float64(_MOST_BRIGHTENING * self.scale), x, source, fault)
        dtype: Any = np.uint8 if self.as_bytes else np.float32
        if self.is_raw:
            dtype = np.promote_types(x.dtype, np.float32)
        return torch.from_numpy(np.array(shaped, dtype=dtype, order="C"))

    def _unchanged(self, x: Array, source: str) -> Tensor:
        check_numbers(x.reshape(len(x), -1) if x.ndim > 4 and x.size else x, source)
        if x.shape[1:] != self.shape:
            raise UserError(
                f"{source} has samples of shape {x.shape[1:]}, and the model takes {self.shape}."
            )
        if x.dtype == np.uint8 and self.dtype == "float32":
            raise UserError(f"{source} holds bytes, and the model takes floats. Scale them alike.")
        with np.errstate(invalid="ignore"):
            held = np.array(x, dtype=self.dtype, order="C")
        if self.dtype != "float32":
            _refuse_first(held != x, x, source, f"does not fit {self.dtype}, which the model takes")
        return torch.from_numpy(held)


def is_large(x: AnyArray) -> bool:
    """Whether it is to be converted in parts, as they are needed."""
    is_separable = x.ndim == 2 or (x.ndim > 2 and x.dtype == np.uint8)
    return is_separable and x.nbytes > scratch.MOST_IN_MEMORY


def rows_of(x: Any, rows: Tensor) -> Any:
    """Of an array or a tensor, with no copy where they are all of it."""
    return x if torch.equal(rows, torch.arange(len(x))) else x[rows.numpy()]


def centre_and_spread(x: Array) -> tuple[Array, Array]:
    """Over the first axis."""
    centre = x.mean(axis=0, dtype=np.float64)
    low, high = x.min(axis=0).astype(np.float64), x.max(axis=0).astype(np.float64)
    reach = np.maximum(high - centre, centre - low)
    spread = np.maximum(x.std(axis=0, dtype=np.float64), reach / MOST_DEVIATIONS)
    return centre, np.where(low == high, 1.0, spread)


def as_array(values: Any) -> Array:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    return np.asarray(values)


def as_pixels(x: Array, source: str) -> Array:
    """Bytes of shape (n, channels, height, width), from images that run to 1 or to 255."""
    check_numbers(x, source)
    if x.ndim < 3 or as_images(x).shape[1] not in (1, 3):
        raise UserError(f"{source} must hold images of 1 or 3 channels, and is of shape {x.shape}.")
    if x.dtype != np.uint8:
        white = 255 if x.max() > _OVERSHOOT else 1
        _check_black_to_white(x, source, white)
        x = (x * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    return as_images(x)


def as_images(x: Array) -> Array:
    if x.ndim == 3:
        return x[:, None]
    channels_last = x.ndim == 4 and x.shape[3] <= 4 and x.shape[3] < x.shape[1]
    return x.transpose(0, 3, 1, 2) if channels_last else x


class _BadValue(UserError):
    """Its arguments are the array's name, the value's place, and the rest of the sentence."""

    def __str__(self) -> str:
        source, place, fault = self.args
        return f"{source}[{', '.join(map(str, place))}] = {fault}."


def _refuse_first(is_bad: Array, x: Array, source: str, fault: str) -> None:
    if is_bad.any():
        place = np.unravel_index(is_bad.argmax(), x.shape)
        raise _BadValue(source, place, f"{x[place]} {fault}")


def _check_in_blocks(x: AnyArray, check: Callable[[Array], object]) -> None:
    for rows in scratch.blocks(x.shape):
        try:
            check(x[rows])
        except _BadValue as error:
            source, (row, *rest), fault = error.args
            raise _BadValue(source, (rows.start + row, *rest), fault) from None


def _check_black_to_white(x: Array, source: str, white: float) -> None:
    fault = f"is no pixel from 0 to {white:g}. Do not normalise images: the encoder does that"
    _refuse_first(
        (x < -_UNDERSHOOT * min(white, max(float(x.max()), 1))) | (x > _OVERSHOOT * white),
        x,
        source,
        fault,
    )
    if x.dtype.kind == "f" and 0 < x.max() <= _OVERSHOOT < white:
        raise UserError(f"{source} has pixels from 0 to 1, and the model takes 0 to {white:g}.")


def check_numbers(x: AnyArray, source: str) -> None:
    if x.dtype.kind not in "buif":
        raise UserError(f"{source} must hold real numbers, and has the type {x.dtype}.")
    if not 2 <= x.ndim <= 4 or x.size == 0:
        raise UserError(
            f"{source} must hold samples as (n, features), (n, height, width) or images with "
            f"channels, and has the shape {x.shape}."
        )

    def check(block: Array) -> None:
        in_range = np.abs(block) <= np.float32(FLOAT32_MAX)
        _refuse_first(~in_range, block, source, "is not finite in float32")

    if x.dtype.kind == "f":
        _check_in_blocks(x, check)
