"""The image encoders of transformers."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from camels_train.data.inputs import Array
from camels_train.learner.inputs import layers
from camels_train.learner.inputs.hooks import Picklable
from camels_train.learner.inputs.image_encoder import ImageEncoder, Pixels
from camels_train.learner.inputs.loading import quiet_if_local

_SIZES = ("size", "crop_size", "pad_size")  # among a processor's settings
_PROBE_SIZES = (90, 60), (60, 150)


class HubImages(ImageEncoder):
    def __init__(self, name: str, image_size: int, state: Mapping[str, Any] | None) -> None:
        """``state`` is that of a stored run, whose encoder has been checked already."""
        super().__init__()
        self.name = name
        self._own_processor = transformers.AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False
        )
        with quiet_if_local(name):
            self.model, loaded = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
        if lacking := [key for key in loaded["missing_keys"] if not key.startswith("pooler.")]:
            raise self.cannot_serve(f"it lacks some of its weights, such as {lacking[0]}")
        if loaded["missing_keys"]:  # a classifier's checkpoint, whose pooler would be random
            self.model.pooler = None
        if getattr(self.model.config, "mask_ratio", 0):  # a masked autoencoder is to see everything
            self.model.config.mask_ratio = 0.0

        self._processor = self._own_processor
        self._arguments = {}
        if image_size:
            self._processor = self._resized_processor(image_size)
            if "interpolate_pos_encoding" in inspect.signature(self._body.forward).parameters:
                self._arguments["interpolate_pos_encoding"] = True
        self.resample = Image.Resampling(getattr(self._processor, "resample", 0) or 0).name.lower()
        has_class_token = any("cls_token" in name for name, _ in self.model.named_parameters())
        self._pooling = state["pooling"] if state else "first" if has_class_token else "mean"
        self.has_class_token = self._pooling == "first"
        if state is None:
            self.pixels = self._measured_pixels(image_size)

    @property
    def _body(self) -> Any:
        return getattr(self.model, "vision_model", self.model)  # as in CLIP

    def _process(self, image: Image.Image, **changes: bool) -> Array:
        processed = self._processor(image, return_tensors="pt", **changes)
        values: Array = processed["pixel_values"][0].numpy()
        return values

    def _resized_processor(self, side: int) -> Any:
        """With all its sizes scaled alike, so that it crops the same share."""
        height, width = self._process(Image.new("RGB", (64, 64))).shape[-2:]
        settings = json.loads(self._processor.to_json_string())
        for name in _SIZES:
            for key, size in dict(settings.get(name) or {}).items():
                settings[name][key] = round(size * side / (width if key == "width" else height))
        return type(self._processor).from_dict(settings)

    def _measured_pixels(self, side: int) -> Pixels:
        """What the processor makes of black and of white says how it scales each channel."""
        black, white = map(
            self._process, map(Image.new, ["RGB"] * 2, _PROBE_SIZES, ["black", "white"])
        )
        if black.ndim != 3 or black.shape != white.shape:
            raise self.cannot_serve("its processor does not bring all images to one size")
        if side and black.shape[1:] != (side, side):
            raise self.cannot_serve(f"its processor cannot give --image-size {side}")
        middle = slice(None), black.shape[1] // 2, black.shape[2] // 2
        span = white[middle].astype(float) - black[middle]
        if not (span > 0).all():
            raise self.cannot_serve("its processor scales each image in its own way")
        self.pixels = Pixels(black.shape[1:], (-black[middle] / span).tolist(), (1 / span).tolist())
        grey = self.frame(Image.new("RGB", _PROBE_SIZES[0], (77, 77, 77)))
        if (grey[middle] != 77).any():
            raise self.cannot_serve("its processor scales each image in its own way")
        return self.pixels

    def frame(self, image: Any, is_sized: bool = False) -> Array:
        skipped = {"do_resize": False, "do_center_crop": False} if is_sized else {}
        mean, std = (values.cpu().numpy() for values in (self.pixels.mean, self.pixels.std))
        scaled = (self._process(image, **skipped) * std + mean) * 255
        values: Array = np.rint(scaled).clip(0, 255).astype(np.uint8)
        return values

    def preprocessing(self) -> dict[str, Any]:
        scale = {key: self.pixels.settings()[key] for key in ("mean", "std")}
        settings = json.loads(self._processor.to_json_string())
        return {"library": "transformers", "settings": settings, **scale}

    def state(self) -> dict[str, Any]:
        return super().state() | {"pooling": self._pooling}

    def _embedding_in(self, output: Any) -> Tensor:
        z: Tensor | None = getattr(output, "pooler_output", None)
        if z is not None:
            return z.flatten(1)
        states: Tensor = output.last_hidden_state
        if states.ndim == 4:  # a map of features
            return states.mean(dim=(2, 3))
        return states[:, 0] if self._pooling == "first" else states.mean(dim=1)

    def embedding(self, x: Tensor) -> Tensor:
        return self._embedding_in(self._body(pixel_values=x, **self._arguments))

    def with_blocks(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        output = self._body(pixel_values=x, output_hidden_states=True, **self._arguments)
        states = list(output.hidden_states or ())
        if states and self.has_class_token:  # after any final norm
            states[-1] = output.last_hidden_state
        return self._embedding_in(output), states

    def pooled(self, output: Tensor) -> Tensor:
        return super().pooled(output) if output.ndim == 4 else _mean(output, self.has_class_token)

    def cut(self, trained: Sequence[str]) -> tuple[nn.Module, nn.Module]:
        """For the models that are built as ViT and DINOv2 are."""
        path, first = re.split(r"\.(\d+)\.", trained[0])[:2]
        blocks = list(self.get_submodule(path).children())
        frozen, rest = nn.Sequential(*blocks[: int(first)]), nn.Sequential(*blocks[int(first) :])
        return _Trunk(self, frozen), _Tail(self, rest)

    def save(self, folder: Path) -> None:
        with quiet_if_local(folder.resolve()):
            self.model.save_pretrained(folder)
        self._own_processor.save_pretrained(folder)


def _mean(tokens: Tensor, has_class_token: bool) -> Tensor:
    """Of the patches."""
    return tokens[:, int(has_class_token) :].mean(dim=1)


class _Trunk(Picklable):
    """Gives the tokens after its blocks, and the means of the encoder's `layers`."""

    def __init__(self, encoder: HubImages, blocks: nn.Sequential) -> None:
        super().__init__()
        self.embeddings, self.blocks = encoder._body.embeddings, blocks
        self._arguments, self._layers = encoder._arguments, encoder.layers
        self._has_class_token = encoder.has_class_token

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        outputs = [self.embeddings(x, **self._arguments)]
        for block in self.blocks:
            outputs.append(block(outputs[-1]))
        own = [outputs[place] for place in self._layers if place < len(outputs)]
        return outputs[-1], *(_mean(each, self._has_class_token) for each in own)


class _Tail(Picklable):
    def __init__(self, encoder: HubImages, blocks: nn.Sequential) -> None:
        super().__init__()
        self.blocks, self.norm = blocks, encoder._body.layernorm
        self.pooler = getattr(encoder._body, "pooler", None)
        self._has_class_token = encoder.has_class_token
        self._layer_count = len(encoder.layers)

    def forward(self, tokens: Tensor, *earlier: Tensor) -> Tensor:
        tokens = self.norm(self.blocks(tokens))
        if len(earlier) < self._layer_count:
            earlier = *earlier, _mean(tokens, self._has_class_token)
        if self.pooler is not None:
            return layers.joined(earlier, self.pooler(tokens))
        return layers.joined(earlier, tokens[:, 0] if self._has_class_token else tokens.mean(dim=1))
