"""DINOv2 learns EuroSAT, and should still tell CIFAR-10's images apart by their neighbours.

The stored images are CIFAR-100's, so none is of a class that is scored.
"""

import functools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from fine_tuning.work import ARGUMENTS, Part, Term, Work

MODEL = "facebook/dinov2-small"
SIZE, STEPS, BATCH, RATE = 98, 125, 8, 2e-5
COMPARED = 64  # images, patch by patch


class Images(NamedTuple):
    pixels: Tensor
    labels: Tensor


def _read(folder: Path, start: int, stop: int) -> Images:
    """The same places of each class, in a fixed random order."""
    files, labels = [], []
    for label, own in enumerate(sorted(folder.iterdir())):
        every = sorted(own.iterdir())
        random.Random(0).shuffle(every)
        files += every[start:stop]
        labels += [label] * (stop - start)
    size = {"height": SIZE, "width": SIZE}
    processor = AutoImageProcessor.from_pretrained(MODEL, size=size, do_center_crop=False)
    images = [Image.open(file).convert("RGB") for file in files]
    return Images(processor(images, return_tensors="pt").pixel_values, torch.tensor(labels))


def _tokens(model: Any, pixels: Tensor) -> Tensor:
    return F.normalize(torch.cat([model.base_model(part)[0] for part in pixels.split(64)]), dim=2)


def _class_tokens(model: Any, pixels: Tensor) -> Tensor:
    return _tokens(model, pixels)[:, 0]


class Satellite(Work):
    columns = "EuroSAT", "CIFAR-10", "its patches' cosines, RMS change in %"
    stored_count, replayed = 200, 3
    rivals: ClassVar = {"replay": 0.3, "feature distillation": 3.0}

    def __init__(self, root: Path) -> None:
        train = _read(root / "eurosat", 0, STEPS * BATCH // 10)
        self.train = [{"pixel_values": x, "labels": y} for x, y in zip(*train, strict=True)]
        self.stored, self.stored_labels = _read(root / "cifar100" / "train", 0, 2)
        self.held_out = {
            "validation": (
                _read(root / "eurosat", 100, 130),
                _read(root / "cifar10" / "train", 0, 30),
            ),
            "test": (_read(root / "eurosat", 200, 270), _read(root / "cifar10" / "test", 0, 60)),
        }
        self.head = self._probe(train)
        with torch.no_grad():
            self.old_patches = {
                part: _tokens(self.model(), other.pixels[:COMPARED])[:, 1:]
                for part, (_, other) in self.held_out.items()
            }

    def _probe(self, train: Images) -> dict[str, Tensor]:
        """Fine-tuning starts from a head that was fitted to the frozen model."""
        model = AutoModelForImageClassification.from_pretrained(MODEL)
        model.classifier = nn.Identity()
        with torch.no_grad():
            z = torch.cat([model(part).logits for part in train.pixels.split(64)])
        fitted = LogisticRegression(C=0.01, max_iter=1000).fit(z, train.labels)
        return {"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}

    def model(self) -> Any:
        model = AutoModelForImageClassification.from_pretrained(MODEL, num_labels=10)
        model.classifier.load_state_dict(self.head)
        return model

    def trainer(self, model: Any, mixin: type, **arguments: Any) -> Callable[..., Any]:
        given = TrainingArguments(
            max_steps=STEPS,
            learning_rate=RATE,
            warmup_steps=STEPS // 10,
            per_device_train_batch_size=BATCH,
            **ARGUMENTS | arguments,
        )
        kind = type("Trainer", (mixin, Trainer), {})
        return functools.partial(kind, model, given, default_data_collator, self.train)

    def rival(self, name: str, model: nn.Module) -> Term:
        with torch.no_grad():
            frozen = _class_tokens(model, self.stored)
        labels = self.stored_labels
        centres = F.normalize(torch.zeros(100, frozen.shape[1]).index_add(0, labels, frozen))

        def term(rows: Tensor) -> Tensor:
            z = _class_tokens(model, self.stored[rows])
            if name == "replay":  # with the labels, which no other method gets
                return F.cross_entropy(20 * z @ centres.T, labels[rows])
            return (z - frozen[rows]).square().sum(dim=1).mean()

        return term

    @torch.no_grad()
    def scores(self, model: Any, part: Part) -> list[float]:
        new, other = self.held_out[part]
        logits = torch.cat([model.eval()(pixels).logits for pixels in new.pixels.split(64)])
        tokens = _tokens(model, other.pixels)
        z, patches, old = tokens[:, 0], tokens[:COMPARED, 1:], self.old_patches[part]
        change = F.mse_loss(patches @ patches.mT, old @ old.mT).sqrt()
        nearest = (z @ z.T).fill_diagonal_(-2).topk(10)
        votes = torch.zeros(len(z), 10).scatter_add(
            1, other.labels[nearest.indices], nearest.values
        )
        hits = logits.argmax(dim=1) == new.labels, votes.argmax(dim=1) == other.labels
        return [100 * each.float().mean().item() for each in (*hits, change)]

    def merit(self, scores: list[float]) -> float:
        return scores[0] + scores[1]
