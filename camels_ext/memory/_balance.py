"""Sharing places evenly between tasks, and between the classes of each.

Everything here works on small CPU tensors, in a fixed number of vectorised steps.
"""

import torch
from torch import Tensor


def sorted_by(groups: Tensor, order: Tensor) -> Tensor:
    """``order``, regrouped by ``groups`` and otherwise unchanged."""
    return order[groups[order].argsort(stable=True)]


def _rank_within(groups: Tensor, order: Tensor) -> Tensor:
    """Each item's position among those of its group, when they are taken in ``order``."""
    order = sorted_by(groups, order)
    grouped = groups[order]
    rank = torch.empty_like(order)
    rank[order] = torch.arange(len(order)) - torch.searchsorted(grouped, grouped)
    return rank


def _renumber(values: Tensor) -> tuple[Tensor, int]:
    distinct, numbers = values.unique(return_inverse=True)
    return numbers, len(distinct)


def keeping_order(
    tasks: Tensor, classes: Tensor, keys: Tensor, weights: Tensor | None = None
) -> Tensor:
    """An order of which every prefix is balanced: tasks take turns, as do the classes of each.

    Within a class, samples come in the order of their random keys, so a prefix holds a uniform
    sample of each class however the data arrived. A group that runs out just loses its turns.
    ``weights`` gives, for each sample, how many turns its task takes in a round.
    """
    classes, class_count = _renumber(classes)
    order = keys.argsort(stable=True)
    cells = _renumber(tasks)[0] * class_count + classes
    order = sorted_by(_rank_within(cells, order), order)
    turns = _rank_within(tasks, order)
    return sorted_by(turns if weights is None else turns / weights, order)


def staying_in_place(places: Tensor) -> Tensor:
    """An order of n distinct places in which each one that is below n stands at its own index."""
    is_inside = places < len(places)
    order = torch.full_like(places, -1)
    order[places[is_inside]] = is_inside.nonzero()[:, 0]
    order[order < 0] = (~is_inside).nonzero()[:, 0]
    return order


def _even_shares(sizes: Tensor, total: Tensor) -> Tensor:
    """Splits ``total`` evenly along the last axis, with no share above its size."""
    ascending = sizes.sort(dim=-1).values
    left_over = total[..., None] - (ascending.cumsum(-1) - ascending)
    level = (left_over / torch.arange(sizes.shape[-1], 0, -1)).amax(dim=-1, keepdim=True)
    return torch.minimum(sizes, level)


def even_batches(tasks: Tensor, classes: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """About one pass over the samples, as rows of ``size`` distinct indices.

    In each row, every task and every class of a task has its even share, rounded up or down, and
    what a small group cannot fill goes to the others. This is systematic sampling: samples lie
    side by side on a line, each as long as its chance of being drawn, and a batch is a comb with
    unit spacing laid over it.
    """
    tasks, task_count = _renumber(tasks)
    classes, class_count = _renumber(classes)
    # Classes are numbered within their task, so that the table of sizes is not mostly empty.
    occupied, cells = (tasks * class_count + classes).unique(return_inverse=True)
    classes = _rank_within(occupied // class_count, torch.arange(len(occupied)))[cells]
    class_count = int(classes.max()) + 1
    cells = tasks * class_count + classes
    sizes = cells.bincount(minlength=task_count * class_count).view(task_count, -1).double()
    shares = _even_shares(sizes, _even_shares(sizes.sum(dim=1), sizes.new_tensor(size)))
    chances = (shares / sizes).view(-1)[cells]

    order = torch.randperm(len(cells), generator=generator)
    order = sorted_by(torch.randperm(sizes.numel(), generator=generator)[cells], order)
    order = sorted_by(torch.randperm(task_count, generator=generator)[tasks], order)
    count = -(-len(cells) // size)
    start = torch.rand((), dtype=torch.float64, generator=generator)
    offsets = (torch.randperm(count, generator=generator) + start) / count
    teeth = offsets[:, None] + torch.arange(size)
    hits = torch.searchsorted(chances[order].cumsum(0), teeth, right=True)
    return order[hits.clamp(max=len(cells) - 1)]
