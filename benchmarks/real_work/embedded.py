"""Whole data sets as `fit` embeds them. Each is embedded once, and kept in a folder."""

import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from camels_train.config.fitting import DEFAULT_BACKBONES
from camels_train.data import Samples, decoding
from camels_train.learner.inputs import Choice, Input
from camels_train.learner.inputs.base import in_batches
from camels_train.learner.inputs.images import Images
from camels_train.learner.inputs.text import Text
from real_work import shortcuts
from real_work.data import RESNET

_DINO = DEFAULT_BACKBONES["images"]
# The encoder of each set of images, and its side. 0 is the encoder's own.
IMAGES = {
    "Grocery Store, ResNet-18": (RESNET, 0),
    "Grocery Store, DINOv2-small": (_DINO, 0),
    "CIFAR-100, DINOv2-small": (_DINO, 112),
}
_TEXTS: dict[str, np.ndarray] = {}


class Rows(NamedTuple):
    z: Tensor  # the joined layers
    y: Tensor
    places: Tensor  # in their part of the set
    own_width: int

    def at(self, rows: Tensor) -> "Rows":
        return Rows(self.z[rows], self.y[rows], self.places[rows], self.own_width)

    def last_layer(self) -> "Rows":
        return self._replace(z=self.z[:, -self.own_width :])


def samples(name: str, root: Path) -> dict[str, Sequence[Any]]:
    """Pairs of an input and its label, for train, test and any val."""
    if name == "Banking77":
        frames = {part: pd.read_csv(root / f"banking77/{part}.csv") for part in ("train", "test")}
        return {part: frame.to_numpy().tolist() for part, frame in frames.items()}
    if name == "CLINC150":
        parts = json.loads((root / "clinc150" / "data_full.json").read_bytes())
        return {part: parts[part] for part in ("train", "val", "test")}
    if name.startswith("CIFAR-100"):
        paths = {part: sorted(root.glob(f"cifar100/{part}/*/*")) for part in ("train", "test")}
        return {part: [(path, path.parent.name) for path in own] for part, own in paths.items()}
    folder = root / "grocery" / "dataset"
    lists = {p: pd.read_csv(folder / f"{p}.txt", header=None) for p in ("train", "val", "test")}
    return {p: list(zip(map(folder.joinpath, f[0]), f[1], strict=True)) for p, f in lists.items()}


@functools.cache
def encoder_of(name: str) -> Input:
    if name in IMAGES:
        return Images.create(Choice(*IMAGES[name], joins_layers=True))
    return Text.create(Choice("", joins_layers=True))


def embed(encoder: Input, inputs: Sequence[Any]) -> Tensor:
    rows, form = torch.arange(len(inputs)), encoder.image_format()
    held = decoding.held(inputs, form) if form else encoder.hold(Samples(rows, rows), inputs)
    with shortcuts.fast_linear_layers():
        return in_batches(encoder, held, encoder.batches(held))


def as_for_the_head(texts: Iterable[str]) -> np.ndarray:
    """An estimator answers on these unit rows as it does on the texts. Each is embedded once."""
    texts = list(texts)
    if new := [text for text in dict.fromkeys(texts) if text not in _TEXTS]:
        _TEXTS.update(zip(new, F.normalize(embed(encoder_of("text"), new)).numpy(), strict=True))
    return np.stack([_TEXTS[text] for text in texts])


def load(name: str, root: Path, out: Path) -> dict[str, Rows]:
    pairs, path = samples(name, root), out / f"{name}.pt"
    if not path.exists():
        encoder = encoder_of(name)
        parts = {part: embed(encoder, [x for x, _ in own]) for part, own in pairs.items()}
        torch.save((parts, encoder.own_width), path)
    parts, own_width = torch.load(path)
    numbers = {label: n for n, label in enumerate(sorted({y for _, y in pairs["train"]}))}
    labels = {part: torch.tensor([numbers[y] for _, y in own]) for part, own in pairs.items()}
    return {p: Rows(parts[p], y, torch.arange(len(y)), own_width) for p, y in labels.items()}
