"""An evaluation as tables and sentences, for the terminal, a CSV file and the page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from camels_train.config.settings import shown
from camels_train.messages import counted
from camels_train.metrics import ERROR, F1, MEASURES, Measure
from camels_train.report import cells

Rows = list[list[str]]

_MOST_COLUMNS = 8


def measure_of(evaluation: Mapping[str, Any]) -> Measure:
    return MEASURES[evaluation["measure"]]


def _nouns(evaluation: Mapping[str, Any]) -> tuple[str, str]:
    return ("tag", "tags") if measure_of(evaluation) is F1 else ("class", "classes")


def shown_stages(evaluation: Mapping[str, Any]) -> list[int]:
    """Of many: the last two, and others at even distances from the first on."""
    stages: list[int] = evaluation["stages"]
    if len(stages) <= _MOST_COLUMNS:
        return stages
    distance = (len(stages) - 2) / (_MOST_COLUMNS - 2)
    return [stages[round(place * distance)] for place in range(_MOST_COLUMNS - 1)] + stages[-1:]


def _cells(evaluation: Mapping[str, Any], scores: Sequence[Any], stages: list[int]) -> list[str]:
    own = (scores[number - 1] for number in stages)
    return ["" if score is None else measure_of(evaluation).number(score, 1) for score in own]


def _header(first: str, stages: list[int]) -> list[str]:
    return [first, "rows", *(f"stage {number}" for number in stages)]


def _answered_rows(evaluation: Mapping[str, Any]) -> int:
    """Those of the classes that the last stage has."""
    others = [*evaluation["never_seen"].values(), *evaluation["dropped"].values()]
    return int(evaluation["rows"] - sum(others))


def title(evaluation: Mapping[str, Any]) -> str:
    rows = counted(evaluation["rows"], "row")
    return f"{shown(evaluation['data'])}, {rows}: each stage's {measure_of(evaluation).title}"


def overview(evaluation: Mapping[str, Any], stages: list[int]) -> Rows:
    """With its header, as `by_class` is."""
    rows = [_header("", stages)]
    for group in evaluation["groups"]:
        name = f"{_nouns(evaluation)[1]} from stage {group['learned_in']}"
        rows.append([name, f"{group['rows']:,}", *_cells(evaluation, group["scores"], stages)])
    if measure_of(evaluation) is F1:
        for name, key in [("micro F1", "scores"), ("macro F1", "macro_scores")]:
            rows.append(
                [name, f"{evaluation['rows']:,}", *_cells(evaluation, evaluation[key], stages)]
            )
        return rows
    known = _answered_rows(evaluation)
    name = "all that it knew" if evaluation["classes"] else "all"
    return [*rows, [name, f"{known:,}", *_cells(evaluation, evaluation["scores"], stages)]]


def by_class(evaluation: Mapping[str, Any], stages: list[int]) -> Rows:
    rows = [
        [each["name"], str(each["rows"]), *_cells(evaluation, each["scores"], stages)]
        for each in evaluation["classes"]
        if each["rows"]
    ]
    return [_header(_nouns(evaluation)[0], stages), *rows] if rows else []


def _with_rows(classes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({rows:,})" for name, rows in classes.items())


def findings(evaluation: Mapping[str, Any]) -> Iterator[str]:
    measure, never_seen = measure_of(evaluation), evaluation["never_seen"]
    plural = _nouns(evaluation)[1]
    if (forgetting := evaluation["forgetting"]) is not None:
        if measure is ERROR:
            yield f"Forgetting: {measure.number(forgetting)}, the last error less the best before."
        else:
            yield (
                f"Forgetting: {measure.number(forgetting, 1)} points, the mean fall of each "
                f"stage's {plural} from their best before the last."
                + " Later classes taking their rows counts too."
                * (measure is not F1)
            )
    if never_seen and measure is F1:
        yield f"Tags that the model has never seen, left unscored: {_with_rows(never_seen)}."
    elif never_seen:
        yield f"Classes that the model has never seen: {_with_rows(never_seen)}."
        rows = _answered_rows(evaluation)
        right = (evaluation["scores"][-1] or 0) * rows / (rows + sum(never_seen.values()))
        yield f"With their rows counted as wrong, the last stage scores {measure.amount(right)}."
    if dropped := evaluation["dropped"]:
        yield (
            f"{plural.title()} that it no longer answers: {_with_rows(dropped)}. Their rows count "
            "only for the stages that had them, and not as forgetting."
        )
    if absent := sum(not each["rows"] for each in evaluation["classes"]):
        yield f"The data has no rows for {absent:,} of the model's {plural}, left unscored."
    scored, in_tables = len(evaluation["stages"]), len(shown_stages(evaluation))
    if skipped := evaluation["skipped"]:
        yield f"Left out by --last, of the forgetting too: {counted(skipped, 'earlier stage')}."
    if removed := len(evaluation["scores"]) - scored - skipped:
        yield f"Unscored, for lack of a model: {counted(removed, 'stage')}. See `camels history`."
    if in_tables < scored:
        yield (
            f"The tables show {in_tables} of the {scored:,} stages that were scored. "
            "`camels evaluate --out` writes them all."
        )


def as_csv(evaluation: Mapping[str, Any]) -> str:
    stages = evaluation["stages"]
    header, *rows = by_class(evaluation, stages) or [
        [c.replace(",", "") for c in row] for row in overview(evaluation, stages)
    ]
    scored, blank = {each["name"] for each in evaluation["classes"]}, [""] * len(stages)
    for name, count in (evaluation["dropped"] | evaluation["never_seen"]).items():
        if name not in scored:
            rows.append([name, str(count), *blank])
    return cells.as_csv([header, *rows])
