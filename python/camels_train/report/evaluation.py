"""An evaluation as tables and sentences, for the terminal, a CSV file and the page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from camels_train.config.settings import shown
from camels_train.data.messages import counted
from camels_train.metrics import ACCURACY, ERROR, Measure
from camels_train.report import cells

Rows = list[list[str]]


def _measure(evaluation: Mapping[str, Any]) -> Measure:
    return ERROR if evaluation["measure"] == ERROR.name else ACCURACY


def _cells(evaluation: Mapping[str, Any], scores: Sequence[float | None]) -> list[str]:
    return ["" if score is None else _measure(evaluation).number(score, 1) for score in scores]


def _stages(evaluation: Mapping[str, Any]) -> list[str]:
    return [f"stage {number}" for number in range(1, len(evaluation["scores"]) + 1)]


def title(evaluation: Mapping[str, Any]) -> str:
    rows = counted(evaluation["rows"], "row")
    return f"{shown(evaluation['data'])}, {rows}: each stage's {_measure(evaluation).title}"


def overview(evaluation: Mapping[str, Any]) -> Rows:
    """With its header, as `by_class` is."""
    rows = [["", "rows", *_stages(evaluation)]]
    for group in evaluation["groups"]:
        name = f"classes from stage {group['learned_in']}"
        rows.append([name, f"{group['rows']:,}", *_cells(evaluation, group["scores"])])
    known = evaluation["rows"] - sum(evaluation["never_seen"].values())
    name = "all that it knew" if evaluation["classes"] else "all"
    return [*rows, [name, f"{known:,}", *_cells(evaluation, evaluation["scores"])]]


def by_class(evaluation: Mapping[str, Any]) -> Rows:
    rows = [
        [each["name"], str(each["rows"]), *_cells(evaluation, each["scores"])]
        for each in evaluation["classes"]
        if each["rows"]
    ]
    return [["class", "rows", *_stages(evaluation)], *rows] if rows else []


def findings(evaluation: Mapping[str, Any]) -> Iterator[str]:
    measure, never_seen = _measure(evaluation), evaluation["never_seen"]
    if (forgetting := evaluation["forgetting"]) is not None:
        if measure is ERROR:
            yield f"Forgetting: {measure.number(forgetting)}, the last error less the best before."
        else:
            yield (
                f"Forgetting: {measure.number(forgetting, 1)} points, the mean fall of each "
                "stage's classes from their best before the last. Later classes "
                "taking their rows counts too."
            )
    if never_seen:
        names = ", ".join(f"{name} ({rows:,})" for name, rows in never_seen.items())
        yield f"Classes that the model has never seen: {names}."
        right = (evaluation["scores"][-1] or 0) * (
            1 - sum(never_seen.values()) / evaluation["rows"]
        )
        yield f"With their rows counted as wrong, the last stage scores {measure.amount(right)}."
    if absent := sum(not each["rows"] for each in evaluation["classes"]):
        yield f"The data has no rows for {absent:,} of the model's classes, left unscored."


def as_csv(evaluation: Mapping[str, Any]) -> str:
    header, *rows = by_class(evaluation) or [
        [c.replace(",", "") for c in row] for row in overview(evaluation)
    ]
    blank = [""] * len(evaluation["scores"])
    rows += [[name, str(count), *blank] for name, count in evaluation["never_seen"].items()]
    return cells.as_csv([header, *rows])
