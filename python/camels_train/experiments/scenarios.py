"""Turning one data set into a sequence of tasks."""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_train import seeding
from camels_train.config.settings import ScenarioSettings
from camels_train.data.dataset import Dataset
from camels_train.data.samples import Samples
from camels_train.errors import UserError


@dataclass(frozen=True)
class Task:
    name: str
    train: Callable[[], Samples]  # made on demand, so that one task's copy exists at a time
    test: Samples


@dataclass(frozen=True)
class Scenario:
    tasks: list[Task]
    output_names: list[str]
    allowed_outputs: Tensor | None = None  # (tasks, outputs), under the task protocol

    @property
    def outputs(self) -> int:
        return len(self.output_names)


def build_scenario(
    settings: ScenarioSettings, dataset: Dataset, source: str, seed: int
) -> Scenario:
    """``source`` is the data's name or path."""
    if settings.scenario == "split":
        scenario = _split(settings, dataset)
    elif settings.scenario == "given":
        scenario = _given(settings, dataset, source)
    elif settings.scenario == "permuted":
        scenario = _views(dataset, [_permuted_view(seed, i) for i in range(settings.tasks)])
    else:
        angles = [index * settings.rotation_step for index in range(settings.tasks)]
        scenario = _views(dataset, list(map(_rotated_view, angles)))
    for task in scenario.tasks:
        if len(task.test) == 0:
            raise UserError(f"{source} has no test samples for the task {task.name!r}.")
    tasks = [
        task if share == 1 else replace(task, train=partial(_shortened, task.train, share))
        for task, share in zip(scenario.tasks, itertools.cycle(_shares(settings.task_shares)))
    ]
    return replace(scenario, tasks=tasks)


def _shares(listed: str) -> list[float]:
    try:
        shares = [float(share) for share in listed.split(",")]
    except ValueError:
        shares = []
    if not shares or not all(0 < share <= 1 for share in shares):
        raise UserError(f"--task-shares must be numbers above 0 and at most 1, got {listed}.")
    return shares


def _shortened(train: Callable[[], Samples], share: float) -> Samples:
    return train().hold_out(share)[1]


def _given(settings: ScenarioSettings, dataset: Dataset, source: str) -> Scenario:
    names = dataset.task_names or [Path(source).name]
    if settings.tasks != len(names) and not dataset.is_cut:
        raise UserError(f"--tasks is {settings.tasks}, but {source} gives {len(names)}.")

    def select(samples: Samples, index: int) -> Samples:
        if samples.tasks is None:
            return samples
        return replace(samples.where(samples.tasks == index), tasks=None)

    tasks = [
        Task(name, partial(select, dataset.train, index), select(dataset.test, index))
        for index, name in enumerate(names)
    ]
    if settings.protocol != "task":
        return Scenario(tasks, dataset.class_names)
    classes = torch.arange(len(dataset.class_names))
    allowed = torch.stack([torch.isin(classes, task.train().y) for task in tasks])
    for task, own in zip(tasks, allowed, strict=True):
        if not own[task.test.y].all():
            warnings.warn(
                f"The task {task.name!r} is tested on classes that it does not train on, which "
                "--protocol task rules out. Is the test data in the tasks' order?",
                stacklevel=1,
            )
    return Scenario(tasks, dataset.class_names, allowed)


_View = tuple[str, Callable[[Tensor], Tensor]]  # a task's name, and what it does to the inputs


def _views(dataset: Dataset, views: list[_View]) -> Scenario:
    train, test = (replace(part, tasks=None) for part in (dataset.train, dataset.test))
    tasks = [Task(name, partial(train.mapped, view), test.mapped(view)) for name, view in views]
    return Scenario(tasks, dataset.class_names)


def _permuted_view(seed: int, index: int) -> _View:
    def permute(x: Tensor) -> Tensor:
        if index == 0:
            return x
        values = x.flatten(2) if x.ndim > 2 else x
        generator = seeding.generator(seed, "permutation", index)
        order = torch.randperm(values.shape[-1], generator=generator)
        return values.gather(-1, order.expand_as(values)).view_as(x)

    return f"permutation {index}", permute


def _rotated_view(degrees: float) -> _View:
    def turn(x: Tensor) -> Tensor:
        return torch.cat([rotate(part, degrees) for part in x.split(4096)]) if degrees else x

    return f"{degrees:g}°", turn


def rotate(images: Tensor, degrees: float) -> Tensor:
    """Turns images anticlockwise about their centres, bilinearly, and keeps their type."""
    height, width = images.shape[-2:]
    angle = torch.tensor(degrees).deg2rad()
    cos, sin = angle.cos().item(), angle.sin().item()
    matrix = torch.tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    grid = F.affine_grid(matrix, [1, 1, height, width], align_corners=False)
    # All images share the grid, so they pass as the channels of one.
    planes = images.reshape(1, -1, height, width).float()
    turned = F.grid_sample(planes, grid, align_corners=False).view(images.shape)
    return (turned if images.is_floating_point() else turned.round()).to(images.dtype)


def _split(settings: ScenarioSettings, dataset: Dataset) -> Scenario:
    classes = len(dataset.class_names)
    # Where the task is given away, a task of one class would be right by construction.
    most = classes if settings.protocol == "class" else classes // 2
    if settings.tasks > most:
        raise UserError(
            f"--scenario split cannot make {settings.tasks} tasks from {classes} classes under the "
            f"{settings.protocol} protocol. Use --tasks {most} or fewer."
        )
    groups = torch.arange(classes).tensor_split(settings.tasks)
    shared_head = settings.protocol == "domain"

    def select(samples: Samples, group: Tensor) -> Samples:
        chosen = samples.where(torch.isin(samples.y, group))
        return replace(chosen, y=chosen.y - group[0] if shared_head else chosen.y, tasks=None)

    tasks = [
        Task(
            ", ".join(dataset.class_names[label] for label in group.tolist()),
            partial(select, dataset.train, group),
            select(dataset.test, group),
        )
        for group in groups
    ]
    if shared_head:
        return Scenario(
            tasks, [f"class {place + 1} of its task" for place in range(len(groups[0]))]
        )
    if settings.protocol == "class":
        return Scenario(tasks, dataset.class_names)
    allowed = torch.stack([torch.isin(torch.arange(classes), group) for group in groups])
    return Scenario(tasks, dataset.class_names, allowed)
