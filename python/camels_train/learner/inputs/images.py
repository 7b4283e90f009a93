"""Images, through a model of timm or of transformers. Each is imported when it is needed."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from camels_train.config.fitting import DEFAULT_BACKBONES
from camels_train.data import InputFormat
from camels_train.errors import UserError
from camels_train.learner.inputs.base import Choice, Input, are_alike
from camels_train.learner.inputs.image_encoder import ImageEncoder, Pixels
from camels_train.learner.inputs.loading import loading

_SMALLEST_SIDE = 8


def _open(name: str, image_size: int, state: Mapping[str, Any] | None = None) -> ImageEncoder:
    if Path(name).is_dir():
        is_timms = "architecture" in json.loads((Path(name) / "config.json").read_bytes())
    else:
        is_timms = "/" not in name or name.startswith(("timm/", "hf-hub:", "hf_hub:"))
    if is_timms:
        from camels_train.learner.inputs.timm_images import TimmImages

        return TimmImages(name, image_size).eval().requires_grad_(False)
    from camels_train.learner.inputs.hub_images import HubImages

    return HubImages(name, image_size, state).eval().requires_grad_(False)


class Images(Input):
    """Its instances are those of the library that has the model."""

    kind = ImageEncoder.kind

    @classmethod
    def after_reading(cls, inputs: InputFormat, choice: Choice) -> Input | None:
        return cls.create(choice) if len(inputs.shape) == 3 else None

    @classmethod
    def create(cls, choice: Choice) -> ImageEncoder:
        name, side = choice.encoder or DEFAULT_BACKBONES[cls.kind], choice.image_size
        if 0 < side < _SMALLEST_SIDE:
            raise UserError(f"--image-size must be at least {_SMALLEST_SIDE}, got {side}.")
        with loading(name, cls.kind) as source:
            encoder = _open(source, side)
            encoder.name = name
            try:
                x = encoder.pixels(encoder.example().expand(2, -1, -1, -1))
                z = encoder.embedding(x)
            except (RuntimeError, ValueError, AssertionError) as error:
                if side:
                    raise UserError(f"{name} cannot take --image-size {side}: {error}") from error
                raise
        if not are_alike(z[:1], z[1:]):
            raise encoder.cannot_serve("it embeds one image differently each time")
        if choice.joins_layers:
            encoder.join_layers(x, z)
        return encoder

    @classmethod
    def load(
        cls, folder: Path, state: Mapping[str, Any], inputs: InputFormat, choice: Choice
    ) -> Input:
        with loading(str(folder), cls.kind) as source:
            encoder = _open(source, choice.image_size, state)
        encoder.name, encoder.is_framed = choice.encoder, state["is_framed"]
        encoder.pixels = Pixels(**state["pixels"])
        encoder.take_layers(state)
        return encoder
