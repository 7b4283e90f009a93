"""Summaries of an accuracy matrix, whose row k holds every task's accuracy after task k."""

from collections.abc import Sequence
from statistics import fmean

Matrix = Sequence[Sequence[float]]


def summarise(matrix: Matrix) -> dict[str, float]:
    final, earlier = matrix[-1], range(len(matrix) - 1)
    # The best earlier accuracy is taken from the task's own training onwards: before that there
    # was nothing to forget.
    drops = [max(row[task] for row in matrix[task:-1]) - final[task] for task in earlier]
    changes = [final[task] - matrix[task][task] for task in earlier]
    return {
        "average_accuracy": fmean(final),
        "forgetting": fmean(drops or [0]),
        "backward_transfer": fmean(changes or [0]),
    }
