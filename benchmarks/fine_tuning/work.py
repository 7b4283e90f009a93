"""What a piece of fine-tuning work must say about itself, and what all of them share."""

import csv
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal
from xml.etree import ElementTree

from torch import Tensor, nn

Part = Literal["validation", "test"]
Labelled = list[tuple[str, str]]
Term = Callable[[Tensor], Tensor]  # from the numbers of some stored samples to a loss

ARGUMENTS: dict[str, Any] = {
    "use_cpu": True,
    "report_to": [],
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
    "remove_unused_columns": False,
}


class Work(ABC):
    """A model, a new task, the samples that may be stored, and the scores."""

    columns: ClassVar[tuple[str, ...]]
    rivals: ClassVar[dict[str, float]]  # the weight that each one tries first
    stored: Any  # one batch
    stored_count: ClassVar[int]
    replayed: ClassVar[int]  # in each step, by every method that replays
    gram_weight: ClassVar[float] = 50.0  # at which that term is about as large as the anchor

    @abstractmethod
    def model(self) -> Any:
        """A new copy of the pretrained model."""

    @abstractmethod
    def trainer(self, model: nn.Module, mixin: type, **arguments: Any) -> Callable[..., Any]:
        """Returns what makes the library's usual trainer, with ``mixin`` as a further base."""

    @abstractmethod
    def rival(self, name: str, model: Any) -> Term:
        """A rival's unweighted term. It is made before training."""

    @abstractmethod
    def scores(self, model: Any, part: Part) -> list[float]:
        """One for each of the `columns`."""

    @abstractmethod
    def merit(self, scores: list[float]) -> float:
        """What tuning maximises."""


def banking(root: Path, part: str) -> Labelled:
    """Banking77's texts and intents, in a fixed random order."""
    with (root / "banking77" / f"{part}.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    return rows


def cranfield(root: Path, field: str) -> list[str]:
    """The ``"title"`` or ``"text"`` of each document."""
    documents = (root / "cranfield" / "cran.all.1400.xml").read_text(encoding="utf-8")
    found = ElementTree.fromstring(f"<all>{documents}</all>")
    return [" ".join(document.findtext(field, "").split()) for document in found]
