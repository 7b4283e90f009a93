"""The image encoders of transformers."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from camels_train.data import InputFormat
from camels_train.errors import UserError
from camels_train.learner.pretrained._quiet import quiet_if_local
from camels_train.learner.pretrained.base import ImageEncoder, Pixels

_STRETCHED_FROM = 384  # processors that have a crop_pct ignore it from this size on


def _size_and_crop(config: dict[str, Any]) -> tuple[tuple[int, int], float | None]:
    size = config["size"]
    shortest = size.get("shortest_edge")
    if config.get("do_center_crop"):
        height, width = config["crop_size"]["height"], config["crop_size"]["width"]
        return (height, width), min(height / (shortest or size["height"]), 1.0)
    if shortest:
        is_stretched = "crop_pct" in config and shortest >= _STRETCHED_FROM
        return (shortest, shortest), None if is_stretched else config.get("crop_pct", 1.0)
    return (size["height"], size["width"]), None


class HubImageEncoder(ImageEncoder):
    def __init__(self, name: str, image_size: int) -> None:
        super().__init__()
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False
        )
        with quiet_if_local(name):
            self.model, loaded = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
        if lacking := [key for key in loaded["missing_keys"] if not key.startswith("pooler.")]:
            raise UserError(f"{name} lacks some of its weights, such as {lacking[0]}.")
        if loaded["missing_keys"]:  # a classifier's checkpoint, whose pooler would be random
            self.model.pooler = None
        config = self._processor.to_dict()
        own_size, crop = _size_and_crop(config)
        size = (image_size, image_size) if image_size else own_size
        is_normalised = config.get("do_normalize")
        statistics = (
            (config["image_mean"], config["image_std"]) if is_normalised else ([0.0], [1.0])
        )
        self.pixels = Pixels(size, *statistics)
        resample = Image.Resampling(config.get("resample", Image.Resampling.BICUBIC)).name.lower()
        self.files = InputFormat.of_images(*size, crop=crop, resample=resample)
        stretches = "interpolate_pos_encoding"
        can_stretch = stretches in inspect.signature(self._body().forward).parameters
        self._arguments = {stretches: True} if can_stretch and size != own_size else {}

    def _body(self) -> nn.Module:
        body: nn.Module = getattr(self.model, "vision_model", self.model)  # as in CLIP
        return body

    def forward(self, images: Tensor) -> Tensor:
        output = self._body()(pixel_values=self.pixels(images), **self._arguments)
        z: Tensor | None = getattr(output, "pooler_output", None)
        if z is None:
            states = output.last_hidden_state
            z = states[:, 0] if states.ndim == 3 else states.mean(dim=(2, 3))
        return z.flatten(1)

    def save(self, folder: Path) -> None:
        with quiet_if_local(folder.resolve()):
            self.model.save_pretrained(folder)
        self._processor.save_pretrained(folder)
