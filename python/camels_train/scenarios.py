"""Turning one data set into a sequence of tasks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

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
    scenario = _split(config, dataset) if config.scenario == "split" else _views(config, dataset)
    tasks = [
        task if share == 1 else replace(task, train=partial(_shortened, task.train, share))
        for task, share in zip(scenario.tasks, config.shares, strict=True)
    ]
    return replace(scenario, tasks=tasks)


def _shortened(train: Callable[[], Samples], share: float) -> Samples:
    return train().hold_out(share)[1]


def _views(config: Config, dataset: Dataset) -> Scenario:
    views = [
        _permuted_view(config, index)
        if config.scenario == "permuted"
        else _rotated_view(config, index)
        for index in range(config.tasks)
    ]
    tasks = [Task(name, partial(view, dataset.train), view(dataset.test)) for name, view in views]
    return Scenario(tasks, dataset.class_names)


_View = tuple[str, Callable[[Samples], Samples]]


def _permuted_view(config: Config, index: int) -> _View:
    def permute(samples: Samples) -> Samples:
        if index == 0:
            return samples
        pixels = samples.x.flatten(2)
        generator = seeding.generator(config.seed, "permutation", index)
        order = torch.randperm(pixels.shape[-1], generator=generator)
        return Samples(pixels.gather(-1, order.expand_as(pixels)).view_as(samples.x), samples.y)

    return f"permutation {index}", permute


def _rotated_view(config: Config, index: int) -> _View:
    degrees = index * config.rotation_step

    def turn(samples: Samples) -> Samples:
        if degrees == 0:
            return samples
        return Samples(torch.cat([rotate(x, degrees) for x in samples.x.split(4096)]), samples.y)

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
        chosen = samples.take(torch.isin(samples.y, group).nonzero()[:, 0])
        return Samples(chosen.x, chosen.y - group[0]) if shared_head else chosen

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
