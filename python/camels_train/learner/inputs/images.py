"""Images, through a model of timm or of transformers.

The model's library resizes and crops each image. It is then held as bytes, which are a quarter of
the floats that the model takes, and `Images.pixels` gives those floats back.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_train.config.fitting import DEFAULT_BACKBONES
from camels_train.data import InputFormat, formats
from camels_train.data.inputs import Array, as_pixels
from camels_train.errors import UserError
from camels_train.learner.inputs.base import Choice, Pretrained, are_alike
from camels_train.learner.inputs.loading import loading
from camels_train.predictor import ExportEntry

_MOST_IMAGES, _MOST_PIXEL_VALUES = 128, 2**21  # in one batch, on a CPU
_SMALLEST_SIDE = 8


@dataclass(frozen=True)
class _Framed(InputFormat):
    """Images of any size, which a library brings to `shape`."""

    frame: Any = field(default=None, compare=False)

    is_lazy = True

    def own_framing(self) -> Callable[[Any], Array]:
        return self.frame  # type: ignore[no-any-return]

    def reader(self, x: Array, source: str) -> Callable[[Tensor], Tensor]:
        from PIL import Image

        images, mode = as_pixels(x, source), "RGB" if self.shape[0] == 3 else "L"

        def frame(image: Array) -> Array:
            values = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
            return self.own_framing()(Image.fromarray(values).convert(mode))

        return lambda rows: torch.from_numpy(np.stack([frame(images[r]) for r in rows.tolist()]))

    def convert(self, x: Array, source: str) -> Tensor:
        return self.reader(x, source)(torch.arange(len(x)))


class Pixels(nn.Module):
    """From held images to what the model takes: (image / white - mean) / std."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, size: Sequence[int], mean: Sequence[float], std: Sequence[float], white: float = 255
    ) -> None:
        super().__init__()
        self.size, self.white = tuple(size), white
        for name, values in [("mean", mean), ("std", std)]:
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def settings(self) -> dict[str, Any]:
        mean, std = (values.flatten().tolist() for values in (self.mean, self.std))
        return {"size": list(self.size), "mean": mean, "std": std, "white": self.white}

    def forward(self, images: Tensor) -> Tensor:
        x = images.float() / self.white
        if x.shape[2:] != self.size:  # only in runs of format 1, which hold arrays as they came
            x = F.interpolate(x, self.size, mode="bilinear", antialias=x.shape[2] > self.size[0])
        return ((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


class Images(Pretrained):
    kind = "images"
    settings_read = ("image_size",)

    pixels: Pixels
    resample: str  # the name of the filter that resizes
    is_framed = True  # by the library. Runs of format 1 have a plain framing in their format.

    def frame(self, image: Any) -> Array:
        """A PIL image as the library resizes and crops it: bytes, with the channels first."""
        raise NotImplementedError

    def preprocessing(self) -> dict[str, Any]:
        """What a server needs in order to do as `frame` does."""
        raise NotImplementedError

    @staticmethod
    def _open(name: str, image_size: int, state: Mapping[str, Any] | None = None) -> "Images":
        if Path(name).is_dir():
            is_timms = "architecture" in json.loads((Path(name) / "config.json").read_bytes())
        else:
            is_timms = "/" not in name or name.startswith(("timm/", "hf-hub:", "hf_hub:"))
        if is_timms:
            from camels_train.learner.inputs.timm_images import TimmImages

            return TimmImages(name, image_size).eval().requires_grad_(False)
        from camels_train.learner.inputs.hub_images import HubImages

        return HubImages(name, image_size, state).eval().requires_grad_(False)

    @classmethod
    def before_reading(cls, data: Any, choice: Choice) -> Any:
        is_folder = isinstance(data, Path) and data.is_dir()
        return cls.create(choice) if is_folder or formats.holds_images(data) else None

    @classmethod
    def after_reading(cls, inputs: InputFormat, choice: Choice) -> Any:
        return cls.create(choice) if len(inputs.shape) == 3 else None

    @classmethod
    def create(cls, choice: Choice) -> "Images":
        name, side = choice.encoder or DEFAULT_BACKBONES[cls.kind], choice.image_size
        if 0 < side < _SMALLEST_SIDE:
            raise UserError(f"--image-size must be at least {_SMALLEST_SIDE}, got {side}.")
        with loading(name, cls.kind) as source:
            images = cls._open(source, side)
            images.name = name
            try:
                first, second = images(images.example().expand(2, -1, -1, -1))[:, None]
            except (RuntimeError, ValueError, AssertionError) as error:
                if side:
                    raise UserError(f"{name} cannot take --image-size {side}: {error}") from error
                raise
        if not are_alike(first, second):
            raise images.cannot_serve("it embeds one image differently each time")
        return images

    @classmethod
    def load(
        cls, folder: Path, state: Mapping[str, Any], inputs: InputFormat, choice: Choice
    ) -> Any:
        with loading(str(folder), cls.kind) as source:
            images = cls._open(source, choice.image_size, state)
        images.name, images.is_framed = choice.encoder, state["is_framed"]
        images.pixels = Pixels(**state["pixels"])
        return images

    def state(self) -> dict[str, Any]:
        return {"is_framed": self.is_framed, "pixels": self.pixels.settings()}

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.pixels.mean), *self.pixels.size

    def image_format(self) -> InputFormat | None:
        if not self.is_framed:
            return None
        return _Framed(self.shape, scale=255, as_bytes=True, levels=None, frame=self.frame)

    @property
    def batch_size(self) -> int:
        size = min(max(_MOST_PIXEL_VALUES // math.prod(self.shape), 1), _MOST_IMAGES)
        return self.batch_factor * size

    def example(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(256, (1, *self.shape), generator=generator, dtype=torch.uint8)

    def export_entry(self, inputs: InputFormat) -> ExportEntry | None:
        if not self.is_framed:
            return None
        about = {"kind": "images", "shape": self.shape, "levels": inputs.levels}
        examples = {"images": self.example().repeat(2, 1, 1, 1)}
        return ExportEntry(
            examples, lambda x: x, about | self.preprocessing() | self._plain_framing()
        )

    def _plain_framing(self) -> dict[str, Any]:
        """The crop and the filter that come within a pixel of `frame`, if there are any."""
        from PIL import Image

        from camels_train.pixels import Framing

        channels, height, width = self.shape
        # Red rises from top to bottom, so the range that is left of it is the share that was kept.
        down = Image.linear_gradient("L")
        probe = (
            Image.merge("RGB", [down, down.rotate(90), down.rotate(180)]) if channels == 3 else down
        )
        probe = probe.resize((6 * width, 4 * height))
        framed = self.frame(probe).astype(float)
        kept = np.polyfit(np.arange(height), framed[0, :, 0], 1)[0] * height / 256
        for crop in (None, min(round(float(kept), 3), 1.0)) if kept > 0 else ():
            plain = Framing(height, width, crop, self.resample)
            if np.abs(plain(probe) - framed).mean(axis=(1, 2)).max() < 256 / min(height, width):
                return {"crop": crop, "resample": self.resample}
        return {}
