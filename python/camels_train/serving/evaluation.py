"""Scoring every stage of a run on one labelled file, class by class."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from camels_train.config.options import changed
from camels_train.config.settings import FROM_PYTHON, Settings, shown
from camels_train.data import InMemory, Prior, Samples, folders, load_source
from camels_train.data.source import Part
from camels_train.data.targets import Classes
from camels_train.errors import UserError
from camels_train.predictor import Predictor
from camels_train.serving.opening import OpenRun
from camels_train.store import files

Evaluation = dict[str, Any]

_VERSION = 1
_FILE, _FORMAT = "evaluation.json", "camels_evaluation"


def _labelled(model: Predictor, data: Any, given: Settings) -> Part:
    """Of data that has splits, the test part."""
    if isinstance(data, Path) and data.is_dir():
        own = folders.splits(data)
        data = own.get("test") or own.get("val") or data
    name = str(data) if isinstance(data, Path) else FROM_PYTHON + "data"
    settings = changed(
        model.settings_for(given),
        data=name,
        test_data="",
        task_column="",
        time_column="",
        time_order=False,
    )
    prior = Prior(model.inputs, model.classes, is_resumed=True)
    source = load_source(
        settings, prior, None if isinstance(data, Path) else model.readable(InMemory(data))
    )
    for sentence in (note for note in source.notes if note.startswith("Left out: ")):
        warnings.warn(f"{source.train.name}: {sentence}", stacklevel=1)
    return source.test or source.train


def _by_class(is_right: Tensor, y: Tensor, known: int) -> list[float | None]:
    """None for a class that has no rows."""
    sizes = y.bincount(minlength=known)[:known].tolist()
    right = y[is_right].bincount(minlength=known)[:known].tolist()
    return [count / size if size else None for count, size in zip(right, sizes, strict=True)]


def _over(scores: Sequence[float | None], sizes: Sequence[int], classes: range) -> float | None:
    rows = sum(sizes[each] for each in classes)
    return sum((scores[each] or 0) * sizes[each] for each in classes) / rows if rows else None


def _of_classes(names: list[str], y: Tensor, scores: list[list[float | None]]) -> Evaluation:
    """``scores`` has each stage's accuracy on each class that it knows."""
    sizes, ends = y.bincount(minlength=len(names)).tolist(), list(map(len, scores))
    spans = map(range, [0, *ends], ends)
    groups: list[Evaluation] = [
        {
            "learned_in": first,
            "rows": sum(sizes[each] for each in span),
            "scores": [
                _over(own, sizes, span) if len(own) >= span.stop else None for own in scores
            ],
        }
        for first, span in enumerate(spans, start=1)
        if any(sizes[each] for each in span)
    ]
    courses = ([score for score in group["scores"] if score is not None] for group in groups)
    drops = [max(course[:-1]) - course[-1] for course in courses if course[1:]]
    return {
        "scores": [_over(own, sizes, range(len(own))) for own in scores],
        "forgetting": fmean(drops) if drops else None,
        "groups": groups,
        "classes": [
            {
                "name": name,
                "rows": sizes[each],
                "learned_in": next(n for n, end in enumerate(ends, start=1) if each < end),
                "scores": [own[each] if each < len(own) else None for own in scores],
            }
            for each, name in enumerate(names[: ends[-1]])
        ],
        "never_seen": dict(zip(names[ends[-1] :], sizes[ends[-1] :], strict=True)),
    }


@torch.no_grad()
def evaluate(run: OpenRun, data: Any, given: Settings) -> Evaluation:
    newest = run.model()
    part = _labelled(newest, data, given)
    target = newest.target.extended(part)
    y, form = target.encode(part), None
    prepared: Samples | None = None
    scores: list[Any] = []
    for number in range(1, len(run.ids) + 1):
        model = newest if number == len(run.ids) else run.model(number)
        if prepared is None or model.inputs != form:  # a later stage may know more categories
            form = model.inputs
            prepared = model.prepare(part.samples(form, y), part.texts)
        outputs = model.outputs(prepared).values
        if not outputs.amax(dim=1).isfinite().all():
            raise UserError(f"A sample of {part.name} is too far from the training data's range.")
        each = target.scores(outputs, y)
        is_classes = isinstance(target, Classes)
        scores.append(_by_class(each, y, len(model.classes)) if is_classes else float(each.mean()))
    record = {"data": shown(part.name), "rows": len(y), "measure": target.measure.name}
    if isinstance(target, Classes):
        return record | _of_classes(target.names, y, scores)
    forgetting = scores[-1] - min(scores[:-1]) if scores[1:] else None
    return record | {
        "scores": scores,
        "forgetting": forgetting,
        "groups": [],
        "classes": [],
        "never_seen": {},
    }


def _is_ours(path: Path) -> bool:
    with files.reading(path):
        return _FORMAT.encode() in path.read_bytes()[:100]


def keep_for_the_report(run: OpenRun, evaluation: Evaluation) -> None:
    path = run.path / _FILE
    content = {"format": _FORMAT, "format_version": _VERSION, "stage_ids": run.ids} | evaluation
    try:
        if path.exists() and not _is_ours(path):
            raise UserError(f"{path} was not written by camels.")
        files.write_atomically(path, json.dumps(content, allow_nan=False).encode())
    except UserError as error:
        warnings.warn(f"The report will not show these scores. {error}", stacklevel=1)


def has_evaluation(folder: Path) -> bool:
    return (folder / _FILE).exists() and _is_ours(folder / _FILE)


def kept(run: OpenRun) -> Evaluation | None:
    """The latest evaluation, unless the stages that it scored have been replaced."""
    if not has_evaluation(run.path):
        return None
    with files.reading(path := run.path / _FILE):
        content: Evaluation = json.loads(path.read_bytes())
        files.check_version(content, _VERSION, path)
        return content if content["stage_ids"] == run.ids[: len(content["stage_ids"])] else None
