"""What the image encoders of timm and of transformers share.

The model's library resizes and crops each image. It is then held as bytes, which are a quarter of
the floats that the model takes, and `Pixels` gives those floats back.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_train.data import InputFormat
from camels_train.data.inputs import Array, as_pixels, is_large
from camels_train.data.scratch import AnyArray
from camels_train.learner.inputs import layers
from camels_train.learner.inputs.base import Pretrained, are_alike
from camels_train.predictor import ExportEntry

_MOST_IMAGES, _MOST_PIXEL_VALUES = 128, 2**21  # in one batch, on a CPU
_DEPTHS = 1 / 4, 1 / 2, 3 / 4  # of the layers that the head gets too


@dataclass(frozen=True)
class _Framed(InputFormat):
    """Images of any size, which a library brings to `shape`."""

    frame: Callable[..., Array] = field(kw_only=True, compare=False)

    is_lazy = True

    def own_framing(self) -> Callable[[Any], Array]:
        return self.frame

    def reader(self, x: AnyArray, source: str) -> Callable[[Tensor], Tensor]:
        from PIL import Image

        images = None if is_large(x) and x.ndim > 2 else as_pixels(np.asarray(x), source)
        mode = "RGB" if self.shape[0] == 3 else "L"

        def chosen(rows: Array) -> Array:
            return as_pixels(x[rows], source) if images is None else images[rows]

        # Such images were prepared for this encoder, and must not be cropped a second time.
        is_sized = chosen(np.arange(1)).shape[2:] == self.shape[1:]

        def frame(image: Array) -> Array:
            values = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
            return self.frame(Image.fromarray(values).convert(mode), is_sized)

        return lambda rows: torch.from_numpy(np.stack([*map(frame, chosen(rows.numpy()))]))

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


class ImageEncoder(Pretrained):
    kind = "images"
    settings_read = ("image_size",)

    pixels: Pixels
    resample: str  # the name of the filter that resizes
    has_class_token = False  # so that the last block's mean is another thing than its embedding
    is_framed = True  # by the library. Runs of format 1 have a plain framing in their format.

    def frame(self, image: Any, is_sized: bool = False) -> Array:
        """A PIL image as the library resizes and crops it: bytes, with the channels first."""
        raise NotImplementedError

    def preprocessing(self) -> dict[str, Any]:
        """What a server needs in order to do as `frame` does."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        return {"is_framed": self.is_framed, "pixels": self.pixels.settings()} | super().state()

    def embedding(self, x: Tensor) -> Tensor:
        """The model's own, of what `pixels` gave."""
        raise NotImplementedError

    def with_blocks(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """That, and what each block or stage gives on the way."""
        raise NotImplementedError

    def pooled(self, output: Tensor) -> Tensor:
        """A block's mean over the image."""
        return output.mean(dim=(2, 3))

    def forward(self, images: Tensor) -> Tensor:
        return self.for_head(self.pixels(images))

    def for_head(self, x: Tensor) -> Tensor:
        if not self.layers:
            return self.embedding(x)
        z, outputs = self.with_blocks(x)
        return layers.joined([self.pooled(outputs[place]) for place in self.layers], z)

    def block_outputs(self, x: Tensor) -> Sequence[Tensor]:
        return self.with_blocks(self.pixels(x))[1]

    def join_layers(self, x: Tensor, z: Tensor) -> None:
        """If the model's library can give them. ``z`` is the `embedding` of ``x``."""
        try:
            own, outputs = self.with_blocks(x)
            places = layers.evenly_spaced(len(outputs), _DEPTHS)
            places += [len(outputs) - 1] if self.has_class_token else []
            means = [self.pooled(outputs[place]) for place in places]
        except (AttributeError, IndexError, TypeError):
            return
        if means and are_alike(z, own) and all(mean.shape[:-1] == z.shape[:1] for mean in means):
            self.layers, self.own_width = places, z.shape[1]

    @torch.no_grad()
    def split(self, trained: Sequence[str]) -> tuple[nn.Module, nn.Module]:
        x = self.pixels(self.example().to(self.device).expand(2, -1, -1, -1))
        try:
            first, second = self.cut(trained)
            trunk, tail = layers.Packing(first), layers.Unpacking(second, first(x))
            is_exact = are_alike(self.for_head(x), tail(trunk(x)))
        except Exception:  # a model that is built otherwise. Not splitting only costs time.
            is_exact = False
        return (nn.Sequential(self.pixels, trunk), tail) if is_exact else super().split(trained)

    def cut(self, trained: Sequence[str]) -> tuple[nn.Module, nn.Module]:
        """`for_head` as two modules, of which the first gives the arguments of the second."""
        raise NotImplementedError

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
