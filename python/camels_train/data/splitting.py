"""From a reader's source to a data set: classes, stages, held-out rows and the fitted format."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from camels_train import seeding
from camels_train.config.settings import DataSettings
from camels_train.data import labels, limits
from camels_train.data.dataset import Dataset
from camels_train.data.inputs import Array, InputFormat, centre_and_spread
from camels_train.data.labels import Labels
from camels_train.data.samples import Samples
from camels_train.data.source import Part, Prior, Source, Times
from camels_train.data.stage_scales import fit_by_stage
from camels_train.data.targets import Classes, stored_target
from camels_train.errors import UserError
from camels_train.messages import counted, listed

_TEST_SHARE = 0.2
_FEWEST_ROWS = 3


def _keyed(part: Part, classes: Classes | None, tasks: list[str]) -> Samples:
    """With each sample's row in the place of its inputs. A number is not yet standardised."""
    y = classes.encode(part) if classes else torch.tensor(part.y)
    numbers = labels.encode(part.tasks, tasks, "task", part.name) if part.tasks else None
    return Samples(torch.arange(len(y)), y, numbers)


def _stages(times: Array, count: int) -> Array:
    """For sorted times. Rows of one time stay together, so there may be fewer than asked."""
    _, starts, sizes = np.unique(times, return_index=True, return_counts=True)
    stages = np.arange(len(starts)) if len(starts) <= count else starts * count // len(times)
    stages = np.repeat(stages, sizes)
    # One with too few rows to train, validate and test on joins the one before.
    merged: Array = (np.cumsum(np.bincount(stages) >= _FEWEST_ROWS) - 1).clip(0)[stages]
    return merged


def _tasks(part: Part, times: Times | None) -> list[str]:
    if part.tasks is None:
        return []
    names = labels.in_natural_order(part.tasks.names)
    limits.check(part.name, len(names), limits.TASKS, "tasks")
    if times is None:
        return names
    starts = np.full(len(names), np.inf)
    np.minimum.at(starts, part.tasks.codes, times.values)
    return sorted(names, key=dict(zip(part.tasks.names, starts, strict=True)).__getitem__)


def _in_time_order(samples: Samples, times: Times, count: int) -> tuple[Samples, list[str]]:
    """Also cuts stages and names them, unless the samples have tasks."""
    # Rows of one time are shuffled, as a file may have them sorted by label.
    order = torch.randperm(len(samples), generator=seeding.generator(0, "ties")).numpy()
    order = order[times.values[order].argsort(kind="stable")]
    samples, values = samples.subset(torch.from_numpy(order)), times.values[order]
    if samples.tasks is not None:
        return samples, []
    stages = _stages(values, count)
    spans = np.split(values, np.flatnonzero(np.diff(stages)) + 1)
    names = [" to ".join(dict.fromkeys(map(times.written, span[[0, -1]]))) for span in spans]
    return replace(samples, tasks=torch.from_numpy(stages)), names


def _for_each_task(samples: Samples, count: int) -> Samples:
    rows = torch.arange(len(samples)).repeat(count)
    return replace(samples.subset(rows), tasks=torch.arange(count).repeat_interleave(len(samples)))


def _with_inputs(
    samples: Samples, part: Part, read: Callable[[Tensor], Tensor], inputs: InputFormat
) -> Samples:
    if inputs.target:
        centre, spread = inputs.target
        samples = replace(samples, y=((samples.y - centre) / spread).float())
    return (
        replace(samples, read=read) if part.is_lazy else replace(samples, held=read(samples.held))
    )


def to_dataset(source: Source, settings: DataSettings, prior: Prior, stages: int = 1) -> Dataset:
    """``stages`` is how many to cut from data in time order that names no tasks."""
    part, is_numeric = source.train, not isinstance(source.train.y, Labels)
    classes = None if is_numeric else Classes(list(prior.classes)).extended(part)
    if classes and len(classes.names) < 2:
        raise UserError(f"{part.name} has the one class {classes.names[0]!r}, and two are needed.")
    times = part.times
    if times is None and settings.time_order and "time_order" in source.settings_read:
        times = Times(np.arange(part.count) + 1, "row {:,}".format)
    tasks, cut = _tasks(part, times), list[str]()
    train = _keyed(part, classes, tasks)
    if source.test is not None and bool(source.test.tasks) != bool(part.tasks):
        raise UserError(f"{part.name} and {source.test.name} must both name tasks, or neither.")
    test = None if source.test is None else _keyed(source.test, classes, tasks)
    if times is not None:
        train, cut = _in_time_order(train, times, stages)
        tasks = tasks or cut

    tested, shares = source.test or part, [] if source.test else [_TEST_SHARE]
    how = f"from {tested.name}"
    for share in [*shares, *filter(None, [settings.validation])]:
        try:
            train, test = train.hold_out(share, latest=times is not None)
        except UserError as error:
            raise UserError(
                f"{part.name} has {counted(len(train), 'labelled sample')}. {error}"
            ) from None
        group = "each stage" if times else "the rows" if is_numeric else "each class"
        tested, how = part, f"{'the latest' if times else 'a random'} {share:.0%} of {group}"
    assert test is not None

    inputs, remarks = source.fit(train.held)
    sizes = None
    if times is not None and not prior.is_resumed:
        inputs, sizes = fit_by_stage(source, train, is_continued=prior.inputs is not None)
    if is_numeric and inputs.target is None:
        inputs = replace(inputs, target=[float(v) for v in centre_and_spread(train.y.numpy())])
    target = classes or stored_target(prior.classes or [source.label], inputs.target)
    use = "validate" if settings.validation else "test"
    lines = [*source.notes, *remarks, *target.describe(part)]
    lines.append(f"Split: {len(train):,} to train on, {len(test):,} to {use} on ({how})")
    if tasks != [str(number + 1) for number in range(len(tasks))]:
        lines.append(f"{'Stages' if times else 'Tasks'}, in order: {listed(tasks)}")
    notes = [f"{part.name}: {counted(part.count, 'sample')}", *(f"  {line}" for line in lines)]
    read = part.reader(inputs)
    train = _with_inputs(train, part, read, inputs)
    test = _with_inputs(test, tested, read if tested is part else tested.reader(inputs), inputs)
    test = _for_each_task(test, len(cut)) if cut and test.tasks is None else test
    used = source.settings_read
    return Dataset(
        train, test, target.names, inputs, tasks, notes, used, bool(times), bool(cut), sizes
    )
