"""Turning one data set into a sequence of tasks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_train import seeding
from camels_train.config import Config
from camels_train.data import Dataset, Samples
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


def build_scenario(config: Config, dataset: Dataset) -> Scenario:
    needs_images = {
        "--scenario rotated": config.scenario == "rotated",
        f"--model {config.model}": config.model in ("dla", "resnet18"),
        f"--augment {config.augment}": config.augment != "none",
    }
    for option, is_used in needs_images.items():
        if is_used and len(dataset.inputs.shape) != 3:
            raise UserError(f"{option} needs images, and {config.data} holds rows of features.")
    build = {"split": _split, "given": _given}.get(config.scenario, _views)
    scenario = build(config, dataset)
    for task in scenario.tasks:
        if len(task.test) == 0:
            raise UserError(f"{config.data} has no test samples for the task {task.name!r}.")
    tasks = [
        task if share == 1 else replace(task, train=partial(_shortened, task.train, share))
        for task, share in zip(scenario.tasks, config.shares, strict=True)
    ]
    return replace(scenario, tasks=tasks)


def _shortened(train: Callable[[], Samples], share: float) -> Samples:
    return train().hold_out(share)[1]


def _given(config: Config, dataset: Dataset) -> Scenario:
    names = dataset.task_names or [Path(config.data).name]
    if config.tasks != len(names):
        raise UserError(f"--tasks is {config.tasks}, but {config.data} gives {len(names)}.")

    def select(samples: Samples, index: int) -> Samples:
        if samples.tasks is None:
            return samples
        return replace(samples.where(samples.tasks == index), tasks=None)

    tasks = [
        Task(name, partial(select, dataset.train, index), select(dataset.test, index))
        for index, name in enumerate(names)
    ]
    if config.protocol != "task":
        return Scenario(tasks, dataset.class_names)
    classes = torch.arange(len(dataset.class_names))
    allowed = torch.stack([torch.isin(classes, task.train().y) for task in tasks])
    return Scenario(tasks, dataset.class_names, allowed)


def _views(config: Config, dataset: Dataset) -> Scenario:
    make = _permuted_view if config.scenario == "permuted" else _rotated_view
    train, test = (replace(part, tasks=None) for part in (dataset.train, dataset.test))
    tasks = [
        Task(name, partial(train.mapped, view), test.mapped(view))
        for name, view in (make(config, index) for index in range(config.tasks))
    ]
    return Scenario(tasks, dataset.class_names)


_View = tuple[str, Callable[[Tensor], Tensor]]


def _permuted_view(config: Config, index: int) -> _View:
    def permute(x: Tensor) -> Tensor:
        if index == 0:
            return x
        values = x.flatten(2) if x.ndim > 2 else x
        generator = seeding.generator(config.seed, "permutation", index)
        order = torch.randperm(values.shape[-1], generator=generator)
        return values.gather(-1, order.expand_as(values)).view_as(x)

    return f"permutation {index}", permute


def _rotated_view(config: Config, index: int) -> _View:
    degrees = index * config.rotation_step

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


def _split(config: Config, dataset: Dataset) -> Scenario:
    classes = len(dataset.class_names)
    # Where the task is given away, a task of one class would be right by construction.
    most = classes if config.protocol == "class" else classes // 2
    if config.tasks > most:
        raise UserError(
            f"--scenario split cannot make {config.tasks} tasks from {classes} classes under the "
            f"{config.protocol} protocol. Use --tasks {most} or fewer."
        )
    groups = torch.arange(classes).tensor_split(config.tasks)
    shared_head = config.protocol == "domain"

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
    if config.protocol == "class":
        return Scenario(tasks, dataset.class_names)
    allowed = torch.stack([torch.isin(torch.arange(classes), group) for group in groups])
    return Scenario(tasks, dataset.class_names, allowed)
