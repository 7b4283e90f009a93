"""Scoring every stage of a run on one labelled file, class by class."""

import json
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from camels_train.config.options import Option, changed
from camels_train.config.settings import FROM_PYTHON, Settings, shown
from camels_train.data import InMemory, Prior, Samples, load_source
from camels_train.data.labels import Labels
from camels_train.data.source import Part
from camels_train.data.targets import Named, Tags
from camels_train.errors import UserError
from camels_train.predictor import Predictor
from camels_train.serving.class_names import ClassNames
from camels_train.serving.opening import OpenRun
from camels_train.store import files

Evaluation = dict[str, Any]
Counts = dict[str, int]  # of rows, by their class
# For each class or tag, two counts whose ratio is its score: its accuracy, or its F1.
Tallies = dict[str, tuple[int, int]]

_VERSION = 1
_FILE, _FORMAT = "evaluation.json", "camels_evaluation"


def _labelled(model: Predictor, data: Any, given: Settings) -> Part:
    """Of data that has splits, the test part."""
    name = str(data) if isinstance(data, Path) else FROM_PYTHON + "data"
    settings = changed(
        model.settings_for(given),
        data=name,
        test_data="",
        task_column="",
        time_column="",
        time_order=False,
    )
    prior = Prior(model.inputs, model.classes, is_resumed=True, for_scoring=True)
    source = load_source(
        settings, prior, None if isinstance(data, Path) else model.readable(InMemory(data))
    )
    for sentence in (note for note in source.notes if note.startswith("Left out: ")):
        warnings.warn(f"{source.train.name}: {sentence}", stacklevel=1)
    return source.test or source.train


def _outputs(
    run: OpenRun, stages: list[int], newest: Predictor, part: Part
) -> Iterator[tuple[int, Predictor, slice, Tensor]]:
    """Of each of those stages, in batches. Those that read their inputs alike share that work."""
    rows = torch.arange(part.count)
    prepared: Samples | None = None
    preparation = None
    for number in stages:
        model = newest if number == len(run.ids) else run.model(number)
        if prepared is None or model.preparation != preparation:
            preparation = model.preparation
            prepared = model.prepare(part.samples(model.inputs, rows), part.for_encoder)
        for some, found in model.in_batches(prepared, f"stage {number} of {len(run.ids)}: scoring"):
            if not found.values.amax(dim=1).isfinite().all():
                raise UserError(
                    f"A sample of {part.name} is too far from the training data's range."
                )
            yield number, model, some, found.values


def _of_a_number(run: OpenRun, stages: list[int], newest: Predictor, part: Part) -> Evaluation:
    errors = dict.fromkeys(stages, 0.0)
    for number, model, rows, outputs in _outputs(run, stages, newest, part):
        if rows.start == 0:
            y = model.target.encode(part)
        errors[number] += model.target.tally(outputs, y[rows])[0] / part.count
    *earlier, last = errors.values()
    return {
        "scores": [errors.get(number) for number in range(1, len(run.ids) + 1)],
        "forgetting": last - min(earlier) if earlier else None,
        "groups": [],
        "classes": [],
        "dropped": {},
        "never_seen": {},
    }


def _score(tallies: Tallies, sizes: Counts, names: Collection[str]) -> float | None:
    """None if those classes have no rows, or the stage lacks one that has."""
    with_rows = [name for name in names if sizes[name]]
    if not with_rows or any(name not in tallies for name in with_rows):
        return None
    right, most = zip(*(tallies[name] for name in names if name in tallies), strict=True)
    return float(sum(right) / sum(most))


def _mean_score(tallies: Tallies, sizes: Counts) -> float | None:
    """Each that has rows counts alike."""
    scores = [right / most for name, (right, most) in tallies.items() if sizes[name]]
    return fmean(scores) if scores else None


def _counts(y: Tensor, names: Sequence[str]) -> Counts:
    counts = y.sum(dim=0) if y.ndim == 2 else y.bincount(minlength=len(names))
    return dict(zip(names, counts.tolist(), strict=True))


def _tallies(
    model: Predictor, outputs: Tensor, own: list[str], y: Tensor, names: list[str]
) -> Tallies:
    """``own`` has today's name for each output, and ``names`` those by which ``y`` is encoded."""
    places, sizes = {name: place for place, name in enumerate(names)}, _counts(y, names)
    if isinstance(model.target, Tags):
        tallies = {}
        for name, given in zip(own, model.target.are_given(outputs).T, strict=True):
            if name in places:
                right = int((given & y[:, places[name]]).sum())
                tallies[name] = 2 * right, int(given.sum()) + sizes[name]
        return tallies
    answers = torch.tensor([places.get(name, -1) for name in own])[outputs.argmax(dim=1)]
    rights = _counts(y[answers == y], names)
    return {name: (rights[name], sizes[name]) for name in own if name in places}


def _of_classes(run: OpenRun, stages: list[int], newest: Predictor, part: Part) -> Evaluation:
    """Labels and answers are compared under today's names, so that all stages have one task."""
    assert isinstance(part.y, Labels)
    names = ClassNames(run.records)
    part = replace(part, y=replace(part.y, names=names.of_data(part.y.names)))
    ever = dict.fromkeys([*newest.classes, *names.learned_in, *run.retired()])
    target = type(newest.target)(list(ever)).extended(part)
    y = target.encode(part)
    sizes, learned_in = _counts(y, target.names), dict(names.learned_in)

    rights: list[Tallies] = [{} for _ in run.ids]  # for each stage, of the classes that it has
    for number, model, rows, outputs in _outputs(run, stages, newest, part):
        own, so_far = names.of_stage(model.classes, number), rights[number - 1]
        for name, (right, most) in _tallies(model, outputs, own, y[rows], target.names).items():
            before = so_far.get(name, (0, 0))
            so_far[name] = before[0] + right, before[1] + most
        for name in own:
            learned_in[name] = min(learned_in.get(name, number), number)

    def scored(classes: Collection[str]) -> Evaluation:
        scores = [_score(right, sizes, classes) for right in rights]
        return {"rows": sum(sizes[name] for name in classes), "scores": scores}

    by_stage = defaultdict(list)
    for name in newest.classes:
        if sizes[name]:
            by_stage[learned_in[name]].append(name)
    groups: list[Evaluation] = [
        {"learned_in": first} | scored(by_stage[first]) for first in sorted(by_stage)
    ]
    courses = ([score for score in group["scores"] if score is not None] for group in groups)
    drops = [max(course[:-1]) - course[-1] for course in courses if course[1:]]
    others = [name for name in target.names[len(newest.classes) :] if sizes[name]]
    dropped = {name: sizes[name] for name in others if name in ever or name in learned_in}
    macro = [_mean_score(right, sizes) for right in rights]
    return {
        "scores": [_score(right, sizes, right) for right in rights],
        **({"macro_scores": macro} if isinstance(target, Tags) else {}),
        "forgetting": fmean(drops) if drops else None,
        "groups": groups,
        "classes": [
            {"name": name, "learned_in": learned_in[name]} | scored([name])
            for name in (*newest.classes, *dropped)
            if name in learned_in
        ],
        "dropped": dropped,
        "never_seen": {name: sizes[name] for name in others if name not in dropped},
    }


@torch.no_grad()
def evaluate(run: OpenRun, data: Any, given: Settings, last: int | None = None) -> Evaluation:
    stages = with_models = run.stages_with_models()
    if last is not None:
        if not run.records:
            raise UserError("--last is for a run of `camels fit`.")
        stages = stages[-Option(kind=int, at_least=1).checked("--last", last) :]
    newest = run.model()
    part = _labelled(newest, data, given)
    score = _of_classes if isinstance(newest.target, Named) else _of_a_number
    return {
        "data": shown(part.name),
        "rows": part.count,
        "measure": newest.target.measure.name,
        "stages": stages,
        "skipped": len(with_models) - len(stages),
        **score(run, stages, newest, part),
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
        count = len(content["stage_ids"])
        # In what an earlier release stored, every stage has a model and every class stays.
        content = {"stages": list(range(1, count + 1)), "skipped": 0, "dropped": {}} | content
        return content if content["stage_ids"] == run.ids[:count] else None
