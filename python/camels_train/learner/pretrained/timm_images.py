"""timm's image encoders."""

import json
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torch.fx.passes.split_module import split_module

from camels_train.data import InputFormat
from camels_train.learner.pretrained.base import ImageEncoder, Pixels


def source_of(name: str) -> str | None:
    """What timm calls the model, if it is one of timm's."""
    if Path(name).is_dir():
        is_timms = "architecture" in json.loads((Path(name) / "config.json").read_bytes())
        return f"local-dir:{name}" if is_timms else None
    if name.startswith("timm/"):
        return f"hf-hub:{name}"
    return name if "/" not in name or name.startswith(("hf-hub:", "hf_hub:")) else None


class TimmEncoder(ImageEncoder):
    def __init__(self, source: str, image_size: int) -> None:
        super().__init__()
        model = timm.create_model(source, pretrained=True, num_classes=0)
        config = timm.data.resolve_model_data_config(model)
        size = (image_size, image_size) if image_size else tuple(config["input_size"][1:])
        if model.pretrained_cfg.get("fixed_input_size") and size != config["input_size"][1:]:
            model = timm.create_model(source, pretrained=True, num_classes=0, img_size=size)
        self.model = model
        self.pixels = Pixels(size, config["mean"], config["std"])
        crop = None if config["crop_mode"] == "squash" else min(config["crop_pct"], 1.0)
        self.files = InputFormat.of_images(*size, crop=crop, resample=config["interpolation"])

    def forward(self, images: Tensor) -> Tensor:
        z: Tensor = self.model(self.pixels(images))
        return z

    def save(self, folder: Path) -> None:
        timm.models.save_for_hf(self.model, str(folder), safe_serialization=True)

    def split(self) -> tuple[nn.Module, nn.Module]:
        try:
            traced = torch.fx.symbolic_trace(self.model)
        except Exception:  # a model that branches on its input. It only costs time.
            return super().split()
        trained = [name.removeprefix("model.") + "." for name in self.last_stage()]
        side, sides = 0, {}
        for node in traced.graph.nodes:
            if node.op in ("call_module", "get_attr"):
                side |= any(name.startswith(f"{node.target}.") for name in trained)
            sides[node] = side
        parts = list(split_module(traced, self.model, sides.__getitem__).children())
        crossing = {
            source
            for node in sides
            for source in node.all_input_nodes
            if sides[source] < sides[node]
        }
        if len(parts) != 2 or len(crossing) != 1:
            return super().split()
        return nn.Sequential(self.pixels, parts[0]), parts[1]
