"""Pretrained encoders, from a model hub or from a folder. None of them runs code of its own.

The libraries are the extra ``[pretrained]``, and each is imported only when it is needed.
"""

import contextlib
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch

from camels_train.errors import UserError, is_out_of_memory, require_extra
from camels_train.learner.pretrained.base import ImageEncoder, Pretrained, TextEncoder

__all__ = ["ImageEncoder", "Pretrained", "TextEncoder", "open_backbone"]

Modality = Literal["images", "text"]


@contextlib.contextmanager
def _explaining_failure(name: str, modality: Modality) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each library, and the hub's client, has its own types
        if is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} needs code from its own repository, and camels never runs such code. "
                "Choose another --backbone."
            ) from error
        advice = (
            "The folder must hold a model as timm, transformers or sentence-transformers saves it."
            if Path(name).is_dir()
            else f"Check that the name is that of a model of {modality}, and check the connection. "
            "Set HF_TOKEN if the model is private. "
            "Without a network, get it elsewhere with `hf download NAME --local-dir FOLDER`, and "
            "give that folder as --backbone."
        )
        cause = textwrap.shorten(str(error), 300) or type(error).__name__
        raise UserError(
            f"Could not load {name} as an encoder of {modality}. {advice}\nThe cause: {cause}"
        ) from error


def open_backbone(name: str, modality: Modality, image_size: int = 0) -> Pretrained:
    """In eval mode and without gradients. An ``image_size`` of 0 is the model's own."""
    require_extra("pretrained", f"A model of {modality}", "timm", "sentence_transformers")
    if (folder := Path(name).expanduser()).is_dir():
        name = str(folder.resolve())
    elif folder.exists() or name.startswith((".", "/", "~")):
        raise UserError(f"--backbone must be a model's name or a folder, and {name} is no folder.")
    encoder: Pretrained
    with _explaining_failure(name, modality):
        if modality == "text":
            from camels_train.learner.pretrained.sentences import SentenceEncoder

            encoder = SentenceEncoder(name)
        else:
            from camels_train.learner.pretrained import timm_images

            if source := timm_images.source_of(name):
                encoder = timm_images.TimmEncoder(source, image_size)
            else:
                from camels_train.learner.pretrained.hub_images import HubImageEncoder

                encoder = HubImageEncoder(name, image_size)
    encoder.eval().requires_grad_(False)
    if isinstance(encoder, ImageEncoder) and image_size:
        try:
            encoder(torch.zeros(1, *encoder.files.shape))
        except (RuntimeError, ValueError, AssertionError) as error:
            raise UserError(f"{name} cannot take --image-size {image_size}: {error}") from error
    return encoder
