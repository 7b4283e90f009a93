"""The table that `camels predict` writes, and its score on any labels, one batch at a time."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from camels_train.metrics import ERROR

Renaming = Callable[[list[str]], list[str]]


def _cell(number: float, form: str) -> str:
    return "" if math.isnan(number) else format(number, form)


def _on_score(
    name: str, total: float, answered: int, labelled: int, amount: Callable[[float], str]
) -> str:
    if not answered:
        return f"Every labelled input was rejected: no {name.lower()}."
    which = "" if answered == labelled else f" that were answered, of {labelled:,}"
    return f"{name} on the {answered:,} labelled inputs{which}: {amount(total / answered)}"


class Values:
    def __init__(self) -> None:
        self._errors, self._answered, self._labelled = 0.0, 0, 0

    def header(self) -> list[str]:
        return ["value"]

    def cells(self, found: Any) -> Iterator[list[str]]:
        return ([_cell(value, ".10g")] for value in found.values.tolist())

    def compare(self, found: Any, truth: Any) -> None:
        pairs = zip(truth.tolist(), found.values.tolist(), strict=True)
        errors = [abs(value - own) for value, own in pairs if math.isfinite(value)]
        answered = [error for error in errors if not math.isnan(error)]
        self._errors += math.fsum(answered)
        self._answered += len(answered)
        self._labelled += len(errors)

    def remarks(self) -> Iterator[str]:
        if self._labelled:
            counts = self._answered, self._labelled
            yield _on_score("Mean absolute error", self._errors, *counts, ERROR.amount)


class Labels:
    """``of_data`` and ``of_model`` give today's names for the data's labels and for the model's."""

    def __init__(self, classes: list[str], k: int, of_data: Renaming, of_model: Renaming) -> None:
        self._classes, self._k = classes, min(k, len(classes))
        self._of_data, self._of_model = of_data, of_model
        # Of a label and its answer. A rejected input has "" for one, and an unlabelled one too.
        self._pairs = Counter[tuple[str, str]]()

    def header(self) -> list[str]:
        ranks = ["", *(f"_{rank + 1}" for rank in range(1, self._k))]
        return [f"{kind}{rank}" for rank in ranks for kind in ("label", "confidence")]

    def cells(self, found: Any) -> Iterator[list[str]]:
        for labels, chances in zip(found.labels, found.confidence.tolist(), strict=True):
            pairs = zip(labels, (_cell(chance, ".4f") for chance in chances), strict=True)
            yield [cell for pair in pairs for cell in pair]

    def compare(self, found: Any, truth: Any) -> None:
        self._pairs.update(zip(truth, (labels[0] for labels in found.labels), strict=True))

    def remarks(self) -> Iterator[str]:
        truth = self._of_data([label for label, _ in self._pairs])
        answers = self._of_model([own for _, own in self._pairs])
        every = zip(truth, answers, self._pairs.values(), strict=True)
        if not (rows := [(label, own, count) for label, own, count in every if label]):
            return
        classes = set(self._of_model(self._classes))
        if classes.isdisjoint(truth):
            yield "None of the input's labels is a class of the model: no accuracy."
            return
        right = sum(count for label, own, count in rows if label == own)
        answered = sum(count for _, own, count in rows if own)
        labelled = sum(count for *_, count in rows)
        yield _on_score("Accuracy", right, answered, labelled, "{:.2%}".format)
        others = sum(count for label, _, count in rows if label not in classes)
        if others and "" in answers:
            rejected = sum(count for label, own, count in rows if label not in classes and not own)
            yield (
                f"Rejected among those whose label is no class of the model: {rejected:,} of "
                f"{others:,}"
            )


class Tags:
    """Without a separator, a row's tags are a JSON array. The rest is as for `Labels`."""

    def __init__(
        self, tags: list[str], separator: str, of_data: Renaming, of_model: Renaming
    ) -> None:
        self._tags, self._separator = tags, separator
        self._of_data, self._of_model = of_data, of_model
        self._shared = self._total = self._answered = 0

    def header(self) -> list[str]:
        return ["tags", *(f"probability_{tag}" for tag in self._tags)]

    def cells(self, found: Any) -> Iterator[list[str]]:
        for own, chances in zip(found.labels, found.probabilities.numpy(), strict=True):
            as_json = json.dumps(own, ensure_ascii=False)
            cell = self._separator.join(own) if self._separator else as_json
            is_rejected = math.isnan(chances[0])
            yield ["" if is_rejected else cell, *(_cell(c, ".4f") for c in chances.tolist())]

    def compare(self, found: Any, truth: Any) -> None:
        are_rejected = found.probabilities[:, 0].isnan().tolist()
        for given, tags, is_rejected in zip(found.labels, truth, are_rejected, strict=True):
            if tags is not None and not is_rejected:
                own, right = set(self._of_model(given)), set(self._of_data(tags))
                self._shared += len(own & right)
                self._total += len(own) + len(right)
                self._answered += 1

    def remarks(self) -> Iterator[str]:
        if self._total:
            score = 2 * self._shared / self._total
            inputs = f"{self._answered:,} labelled inputs that were answered"
            yield f"Micro F1 on the {inputs}: {score:.2%}"
