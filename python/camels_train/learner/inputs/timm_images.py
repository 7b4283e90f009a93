"""The image encoders of timm."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.fx.passes.split_module import split_module

from camels_train.data.inputs import Array
from camels_train.learner.inputs.image_encoder import ImageEncoder, Pixels


class TimmImages(ImageEncoder):
    def __init__(self, name: str, image_size: int) -> None:
        super().__init__()
        if Path(name).is_dir():
            name = f"local-dir:{name}"
        elif name.startswith("timm/"):
            name = f"hf-hub:{name}"
        self.model = timm.create_model(name, pretrained=True, num_classes=0)
        self._config = timm.data.resolve_model_data_config(self.model)
        channels, *size = self._config["input_size"]
        if image_size and size != [image_size] * 2:
            size = [image_size] * 2
            self._config["input_size"] = channels, *size
            if self.model.pretrained_cfg.get("fixed_input_size"):
                self.model = timm.create_model(name, pretrained=True, num_classes=0, img_size=size)
        self._transform = timm.data.create_transform(**self._config, normalize=False)
        self.pixels = Pixels(size, self._config["mean"], self._config["std"])
        self.resample = self._config["interpolation"]

    def frame(self, image: Any, is_sized: bool = False) -> Array:
        if is_sized:
            return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        values: Array = self._transform(image).numpy()
        return values

    def preprocessing(self) -> dict[str, Any]:
        return {"library": "timm", "settings": self._config}

    def forward(self, images: Tensor) -> Tensor:
        z: Tensor = self.model(self.pixels(images))
        return z.flatten(1)

    def save(self, folder: Path) -> None:
        timm.models.save_for_hf(self.model, str(folder), safe_serialization=True)

    def block_outputs(self, x: Tensor) -> Sequence[Tensor]:
        return list(self.model.forward_intermediates(self.pixels(x), intermediates_only=True))

    def last_stage(self) -> list[str]:
        if hasattr(self.model, "forward_intermediates"):
            return super().last_stage()
        matcher = self.model.group_matcher(coarse=True)
        groups = list(timm.models.group_parameters(self.model, matcher).values())
        if len(groups) < 3:
            raise self.cannot_adapt()
        last = groups[-math.ceil((len(groups) - 1) / 4) :]
        return [f"model.{name}" for group in last for name in group]

    def split(self, trained: Sequence[str]) -> tuple[nn.Module, nn.Module]:
        """Cuts the traced graph before its first trained weight, if one tensor crosses there."""
        try:
            traced = torch.fx.symbolic_trace(self.model)
        except Exception:  # a model that branches on its input. Not splitting only costs time.
            return super().split(trained)
        paths = [name.removeprefix("model.") + "." for name in trained]
        is_tail, in_tail = False, {}
        for node in traced.graph.nodes:
            if node.op in ("call_module", "get_attr"):
                is_tail |= any(path.startswith(f"{node.target}.") for path in paths)
            in_tail[node] = is_tail
        parts = list(split_module(traced, self.model, lambda node: int(in_tail[node])).children())
        tail_inputs = {each for node in in_tail if in_tail[node] for each in node.all_input_nodes}
        if len(parts) != 2 or sum(not in_tail[node] for node in tail_inputs) != 1:
            return super().split(trained)
        return nn.Sequential(self.pixels, parts[0]), parts[1]
