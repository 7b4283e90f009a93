"""Getting the tokens of the pretrained models that users bring, and nothing more.

The models are known by their attributes, so that none of their libraries is imported.
"""

from typing import Any

from torch import nn

from camels_ext._native import torch_internals
from camels_ext._pretrained.hugging_face import HuggingFace, library_model_in
from camels_ext._pretrained.reader import Reader
from camels_ext._pretrained.sentences import Sentences
from camels_ext._pretrained.vision import Timm, Torchvision
from camels_ext.memory._padding import Padding

__all__ = ["Reader", "reader_of"]


def reader_of(encoder: nn.Module, padding: Padding) -> Reader | None:
    """None for a model of no known kind."""
    model: Any = torch_internals.uncompiled(encoder)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = torch_internals.uncompiled(model.module)
    if hasattr(model, "preprocess") and hasattr(model, "default_prompt_name"):
        return Sentences(model)
    if (plain := library_model_in(model)) is not None:
        return HuggingFace(model, plain, padding)
    if hasattr(model, "forward_features") and hasattr(model, "num_prefix_tokens"):
        return Timm(model)
    if hasattr(model, "class_token") and hasattr(model, "encoder"):
        return Torchvision(model)
    return None
