"""Summaries of a matrix of scores, whose row k holds every task's score after task k."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from camels_train.errors import UserError

Matrix = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Measure:
    """What a run is scored by, with its keys in the results and the way that it is shown."""

    name: str
    title: str
    sign: int  # 1 where more is better
    scale: int

    @property
    def matrix(self) -> str:
        return f"{self.name}_matrix"

    @property
    def average(self) -> str:
        return f"average_{self.name}"

    @property
    def ahead(self) -> str:
        return f"{self.name}_ahead"

    def number(self, score: float, digits: int = 2) -> str:
        """Without a unit. An error may be of any size, so its digits are significant ones."""
        if self.scale == 100 or abs(score) >= 1000:
            return f"{self.scale * score:z.{digits if self.scale == 100 else 0}f}"
        return f"{score:z.4g}"

    def amount(self, score: float) -> str:
        return self.number(score) + ("%" if self.scale == 100 else "")


ACCURACY = Measure("accuracy", "accuracy, %", sign=1, scale=100)
F1 = Measure("micro F1", "micro F1, %", sign=1, scale=100)
ERROR = Measure("error", "mean absolute error", sign=-1, scale=1)
MEASURES = {measure.name: measure for measure in (ACCURACY, F1, ERROR)}


def measure_of(record: Mapping[str, Any]) -> Measure:
    """Of results, or of a checkpoint's history."""
    return ERROR if record.get(ERROR.matrix) else ACCURACY


def shared_measure(records: Iterable[Mapping[str, Any]]) -> Measure:
    found = set(map(measure_of, records))
    if len(found) > 1:
        raise UserError("Runs on classes and runs on a numeric target cannot be compared.")
    return found.pop()


def summarise(scores: Matrix, measure: Measure = ACCURACY) -> dict[str, float]:
    matrix = [[measure.sign * score for score in row] for row in scores]
    final, earlier = matrix[-1], range(len(matrix) - 1)
    # The best earlier score is taken from the task's own training onwards: before that there was
    # nothing to forget.
    drops = [max(row[task] for row in matrix[task:-1]) - final[task] for task in earlier]
    changes = [final[task] - matrix[task][task] for task in earlier]
    return {
        measure.average: fmean(scores[-1]),
        "forgetting": fmean(drops or [0]),
        "backward_transfer": fmean(changes or [0]),
    }
