"""The data sets that come in stages of classes, each with its validation and test part."""

import functools
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from camels_train import pixels

RESNET, IMAGE_SIZE = "resnet18.a1_in1k", 64


class Rows(NamedTuple):
    x: Any  # an array of texts, numbers or images
    y: Tensor

    def where(self, mask: Tensor) -> "Rows":
        return Rows(self.x[mask.numpy()], self.y[mask])


class Work(NamedTuple):
    train: Rows
    test: Rows
    stages: int
    settings: dict[str, Any]  # all that `fit` is told

    def in_stages(self, seed: int) -> list[Tensor]:
        """Each stage's training rows, as a mask. The seed orders the classes."""
        order = torch.randperm(
            int(self.train.y.max()) + 1, generator=torch.Generator().manual_seed(seed)
        )
        return [torch.isin(self.train.y, classes) for classes in order.tensor_split(self.stages)]


def _numbered(x: Any, names: Any) -> Rows:
    return Rows(np.asarray(x), torch.tensor(np.unique(np.asarray(names), return_inverse=True)[1]))


def images(
    folder: Path,
    start: int,
    stop: int,
    shuffle: bool = False,
    side: int = IMAGE_SIZE,
    classes: int | None = None,
) -> Rows:
    """Of each class. CIFAR-100's file names sort by subspecies, so those need ``shuffle``."""
    paths = []
    for each in sorted(folder.iterdir())[:classes]:
        own = sorted(each.iterdir())
        paths += (random.Random(0).sample(own, len(own)) if shuffle else own)[start:stop]
    framing = pixels.Framing(side, side, crop=0.95)  # every method gets these pixels
    x, _ = pixels.decode(list(map(str, paths)), (3, side, side), None, 2**20, framing)
    return _numbered(x, [path.parent.name for path in paths])


def _every_fifth(rows: Rows) -> tuple[Rows, Rows]:
    is_held_out = torch.arange(len(rows.y)) % 5 == 0
    return rows.where(~is_held_out), rows.where(is_held_out)


@functools.cache
def load(name: str, root: Path, validating: bool) -> Work:
    """While ``validating``, the test part is the validation part."""
    for_images = {"backbone": RESNET, "image_size": IMAGE_SIZE}
    if name == "CIFAR-100":
        train, test = root / "cifar100" / "train", root / "cifar100" / "test"
        scored = images(train, 100, 140, True) if validating else images(test, 0, 100)
        return Work(images(train, 0, 100, True), scored, 10, for_images)
    if name == "EuroSAT":
        scored = images(root / "eurosat", *((400, 600) if validating else (600, 1100)))
        return Work(images(root / "eurosat", 0, 400), scored, 5, for_images)
    if name == "CLINC150":
        parts = json.loads((root / "clinc150" / "data_full.json").read_bytes())
        first, scored = (
            _numbered(*zip(*parts[key], strict=True))
            for key in ("train", "val" if validating else "test")
        )
        return Work(first, scored, 10, {})
    if name == "Banking77":
        frames = (pd.read_csv(root / "banking77" / f"{part}.csv") for part in ("train", "test"))
        first, scored = (
            _numbered(frame["text"].str.strip(), frame["category"]) for frame in frames
        )
    else:
        frame = pd.read_csv(root / "letter" / "letter.csv")
        rows, is_test = (
            _numbered(frame.iloc[:, 1:], frame["Letter"]),
            torch.arange(len(frame)) >= 16_000,
        )
        first, scored = rows.where(~is_test), rows.where(is_test)
    return Work(
        *(_every_fifth(first) if validating else (first, scored)),
        7 if name == "Banking77" else 5,
        {},
    )
