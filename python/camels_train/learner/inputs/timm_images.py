"""The image encoders of timm."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
from torch import Tensor, fx, nn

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

    def embedding(self, x: Tensor) -> Tensor:
        z: Tensor = self.model(x)
        return z.flatten(1)

    def with_blocks(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        last, outputs = self.model.forward_intermediates(x)
        return self.model.forward_head(last).flatten(1), outputs

    def save(self, folder: Path) -> None:
        timm.models.save_for_hf(self.model, str(folder), safe_serialization=True)

    def last_stage(self) -> list[str]:
        if hasattr(self.model, "forward_intermediates"):
            return super().last_stage()
        matcher = self.model.group_matcher(coarse=True)
        groups = list(timm.models.group_parameters(self.model, matcher).values())
        if len(groups) < 3:
            raise self.cannot_adapt()
        last = groups[-math.ceil((len(groups) - 1) / 4) :]
        return [f"model.{name}" for group in last for name in group]

    def cut(self, trained: Sequence[str]) -> tuple[nn.Module, nn.Module]:
        """Cuts the traced graph before its first trained weight."""
        traced = fx.symbolic_trace(_ForHead(self))
        traced.graph.eliminate_dead_code()  # such as the layers that the head does not get
        paths = [f"{name}." for name in trained]
        is_past, in_tail = False, dict[fx.Node, bool]()
        for node in traced.graph.nodes:
            has_weights = node.op in ("call_module", "get_attr")
            is_past |= has_weights and any(path.startswith(f"{node.target}.") for path in paths)
            # The means of the earlier layers are taken late, and yet need no trained weight.
            needs_the_tail = has_weights or any(in_tail[each] for each in node.all_input_nodes)
            in_tail[node] = is_past and needs_the_tail
        *nodes, output = traced.graph.nodes
        trunk, tail = ([node for node in nodes if in_tail[node] == own] for own in (False, True))
        crossing = [node for node in trunk if any(in_tail[user] for user in node.users)]
        return (
            _part_of(traced, trunk[:1], trunk[1:], tuple(crossing)),
            _part_of(traced, crossing, tail, output.args[0]),
        )


def _part_of(
    traced: fx.GraphModule, inputs: list[fx.Node], nodes: list[fx.Node], result: Any
) -> nn.Module:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(result, copies.__getitem__))
    return fx.GraphModule(traced, graph)


class _ForHead(nn.Module):
    """What is traced. Its weights have the names that they have in the encoder."""

    def __init__(self, encoder: TimmImages) -> None:
        super().__init__()
        self.model, self._for_head = encoder.model, encoder.for_head

    def forward(self, x: Tensor) -> Tensor:
        return self._for_head(x)
