"""The data sets of `own_loop.py`, each cut to a few thousand samples in three parts."""

import csv
import json
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.datasets import FashionMNIST
from torchvision.io import ImageReadMode, decode_image

WORDS, _LENGTH = 4096, 20


class Part(NamedTuple):
    x: Tensor
    y: Tensor


class Data(NamedTuple):
    train: Part
    validation: Part
    test: Part


def _cut(
    known: Sequence[Sequence[Any]],
    test: Sequence[Sequence[Any]],
    sizes: tuple[int, int, int],
    read: Callable[[Any], Tensor],
) -> Data:
    """``known`` and ``test`` list each class's samples. ``sizes`` are the parts' for each class."""

    def part(classes: Sequence[Sequence[Any]], start: int, size: int) -> Part:
        rows = [(read(s), y) for y, own in enumerate(classes) for s in own[start : start + size]]
        return Part(torch.stack([x for x, _ in rows]), torch.tensor([y for _, y in rows]))

    train, held_out, tested = sizes
    return Data(part(known, held_out, train), part(known, 0, held_out), part(test, 0, tested))


def _by_class(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Groups (sample, label) pairs, in the order of the labels."""
    classes: dict[Any, list[Any]] = {}
    for sample, label in rows:
        classes.setdefault(label, []).append(sample)
    return [classes[label] for label in sorted(classes)]


def _files(folder: Path) -> list[list[Path]]:
    return [sorted(one_class.iterdir()) for one_class in sorted(folder.iterdir())]


def _image(file: Path) -> Tensor:
    image: Tensor = decode_image(file, ImageReadMode.RGB)
    return image


def _word_ids(text: str) -> Tensor:
    """Hashes a text's first words. The id 0 is padding."""
    words = re.findall(r"\w+", text.lower())[:_LENGTH]
    ids = [1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in words]
    return torch.tensor(ids + [0] * (_LENGTH - len(ids)))


def fashion_mnist(root: Path) -> Data:
    parts = [FashionMNIST(root, train) for train in (True, False)]
    known, test = (_by_class(list(zip(p.data, p.targets.tolist(), strict=True))) for p in parts)
    return _cut(known, test, (1000, 300, 500), lambda image: image[None] / 255)


def cifar10(root: Path) -> Data:
    known, test = (_files(root / "cifar10" / part) for part in ("train", "test"))
    return _cut(known, test, (400, 200, 300), _image)


def cifar100(root: Path) -> Data:
    known, test = (_files(root / "cifar100" / part)[:20] for part in ("train", "test"))
    return _cut(known, test, (96, 40, 60), _image)


def eurosat(root: Path) -> Data:
    files = _files(root / "eurosat")
    known, test = [own[300:] for own in files], [own[:300] for own in files]
    return _cut(known, test, (500, 150, 300), lambda file: F.avg_pool2d(_image(file) / 64 - 1.5, 2))


def letter(root: Path) -> Data:
    with (root / "letter" / "letter.csv").open() as file:
        rows = [([float(v) for v in row[1:]], row[0]) for row in list(csv.reader(file))[1:]]
    known, test = _by_class(rows[:-4000])[:25], _by_class(rows[-4000:])[:25]
    return _cut(known, test, (400, 150, 130), lambda row: (torch.tensor(row) - 6) / 3)


def clinc150(root: Path) -> Data:
    parts = json.loads((root / "clinc150" / "data_full.json").read_text())
    known, test = _by_class(parts["val"] + parts["train"]), _by_class(parts["test"])
    return _cut(known, test, (100, 20, 30), _word_ids)


def banking77(root: Path) -> Data:
    def classes(name: str) -> list[list[str]]:
        with (root / "banking77" / name).open(newline="") as file:
            return _by_class(list(csv.reader(file))[1:])[:50]

    return _cut(classes("train.csv"), classes("test.csv"), (100, 15, 40), _word_ids)
