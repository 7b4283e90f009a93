"""The report's figures. They use no pyplot, so they need no display and leave no global state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from camels_train.metrics import ACCURACY, Measure
from camels_train.report import measures
from camels_train.report.measures import Run

# Users' names are plain text, whatever dollar signs they hold.
STYLE: dict[Any, Any] = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 10}
_MOST_IN_A_LEGEND = 20
_MOST_TSNE_POINTS = 2000
_MARKERS = "osD^vP*X"


def _grid(rows: int, columns: int, width: float = 3.6, height: float = 3.2) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * columns, height * rows), dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _colours(count: int) -> list[Any]:
    if count <= _MOST_IN_A_LEGEND:
        return [colormaps["tab10" if count <= 10 else "tab20"](i) for i in range(count)]
    return [colormaps["turbo"](i / (count - 1)) for i in range(count)]


def _legend(axes: Axes, handles: Sequence[Any], labels: Sequence[str], title: str) -> None:
    if len(labels) > _MOST_IN_A_LEGEND:
        scale = ScalarMappable(Normalize(1, len(labels)), "turbo")
        axes.figure.colorbar(scale, ax=axes, label=f"{title}, in order")
        return
    short = [label if len(label) <= 30 else f"{label[:14]}…{label[-15:]}" for label in labels]
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    axes.legend(handles, short, title=title, ncols=1 + (len(labels) > 12), markerscale=1.5, **place)


def _task_numbers(run: Run) -> list[str]:
    return [str(task + 1) for task in range(run.tasks)]


def _whole_ticks(*axis: Any) -> None:
    for each in axis:
        each.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))


def _task_matrix(axes: Axes, values: Tensor, top: float, form: str) -> None:
    edge = len(values) + 0.5
    image = axes.imshow(values.numpy(), vmin=0, vmax=top, extent=(0.5, edge, edge, 0.5))
    axes.figure.colorbar(image, ax=axes, shrink=0.8)
    _whole_ticks(axes.xaxis, axes.yaxis)
    if len(values) > 10:  # the cells are too small for their numbers
        return
    for i, row in enumerate(values.tolist()):
        for j, value in enumerate(row):
            colour = "black" if value > 0.6 * top else "white"
            axes.text(
                j + 1, i + 1, format(value, form), ha="center", va="center", color=colour, size=7
            )


def accuracy(run: Run) -> Figure:
    figure, ((matrix, curves),) = _grid(1, 2, width=5.2, height=3.9)
    title = run.measure.title
    top, form = (100, ".0f") if run.measure is ACCURACY else (float(run.scores.max()), ".3g")
    _task_matrix(matrix, run.scores, top, form)
    matrix.set(title=title.capitalize(), xlabel="on task", ylabel="after task")
    lines = [
        curves.plot(
            range(task + 1, run.tasks + 1), run.scores[task:, task].tolist(), ".-", color=colour
        )[0]
        for task, colour in enumerate(_colours(run.tasks))
    ]
    curves.set(title="Each task, once learned", xlabel="after task", ylabel=title)
    _whole_ticks(curves.xaxis)
    _legend(curves, lines, _task_numbers(run), "task")
    return figure


def stage_scores(evaluation: Mapping[str, Any], measure: Measure) -> Figure:
    """From `camels evaluate`. A stage with no score is a gap."""
    figure, ((axes,),) = _grid(1, 1, width=9, height=3)
    courses = {"all that it knew": evaluation["scores"]}
    if len(evaluation["groups"]) > 1:
        oldest = evaluation["groups"][0]
        courses[f"classes from stage {oldest['learned_in']}"] = oldest["scores"]
    for label, scores in courses.items():
        values = [math.nan if score is None else measure.scale * score for score in scores]
        axes.plot(range(1, len(values) + 1), values, ".-", label=label, linewidth=1, markersize=3)
    axes.set(xlabel="stage", ylabel=measure.title)
    _whole_ticks(axes.xaxis)
    if len(courses) > 1:
        axes.legend(frameon=False)
    return figure


def losses(run: Run) -> Figure:
    log = run.results["losses"]
    terms = [
        key
        for key in dict.fromkeys(k for entry in log for k in entry)
        if key not in ("task", "step", "loss")
    ] or ["loss"]
    figure, (panels,) = _grid(1, len(terms), width=3.0 if len(terms) > 1 else 5.0)
    for axes, term in zip(panels, terms, strict=True):
        lines = []
        for task, colour in enumerate(_colours(run.tasks)):
            own = [entry for entry in log if entry["task"] == task and entry.get(term, 0) > 0]
            steps, values = ([entry[key] for entry in own] for key in ("step", term))
            lines += axes.plot(
                steps, values, ".-" if len(own) < 5 else "-", color=colour, linewidth=1
            )
        if any(entry.get(term, 0) > 0 for entry in log):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            low, high = axes.get_ylim()
            axes.yaxis.set_minor_formatter("{x:g}" if high < 10 * low else "")
        else:
            axes.text(0.5, 0.5, "off", ha="center", transform=axes.transAxes)
        axes.set(title=term, xlabel="step within the task")
    _legend(panels[-1], lines, _task_numbers(run), "task")
    return figure


def distances(run: Run) -> Figure:
    shown = sorted({0, (run.tasks - 1) // 2})
    figure, rows = _grid(len(shown), 3, height=3.0)
    for panels, task in zip(rows, shown, strict=True):
        expert, final = (measures.cosine_distances(z[task]) for z in (run.expert, run.final))
        matrices = {"expert": expert, "final": final, "difference": (final - expert).abs()}
        for axes, (title, matrix) in zip(panels, matrices.items(), strict=True):
            # Fixed scales, so that runs compare by eye.
            top, colours = (0.5, "magma") if title == "difference" else (1.5, "viridis")
            image = axes.imshow(matrix.numpy(), vmin=0, vmax=top, cmap=colours)
            figure.colorbar(image, ax=axes, shrink=0.8, extend="max")
            axes.set(title=f"Task {task + 1}: {title}", xticks=[], yticks=[])
    return figure


def embedding_map(run: Run) -> Figure:
    points, labels = torch.cat(run.final), torch.cat(run.labels)
    tasks = torch.cat([torch.full_like(y, task) for task, y in enumerate(run.labels)])
    shown = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[
        :_MOST_TSNE_POINTS
    ]
    perplexity = min(30, max((len(shown) - 1) / 3, 0.5))
    plane = torch.zeros(len(shown), 2)
    if len(shown) > 1:
        from sklearn.manifold import TSNE  # slow to import, and only this figure needs it

        tsne = TSNE(perplexity=perplexity, init="random", random_state=0, max_iter=500)
        plane = torch.from_numpy(tsne.fit_transform(points[shown].numpy()))
    figure, (panels,) = _grid(1, 2, width=5.4, height=4.2)
    colourings = ("task", tasks, _task_numbers(run)), ("class", labels, run.results["output_names"])
    for axes, (title, groups, names) in zip(panels, colourings, strict=True):
        colours = _colours(len(names))
        axes.scatter(
            *plane.T.tolist(), s=6, linewidths=0, c=[colours[g] for g in groups[shown].tolist()]
        )
        axes.set(title=f"By {title}", xticks=[], yticks=[])
        _legend(
            axes, [axes.scatter([], [], s=16, color=colour) for colour in colours], names, title
        )
    return figure


def overlaps(run: Run) -> Figure:
    figure, ((axes,),) = _grid(1, 1, width=5.0, height=4.0)
    _task_matrix(axes, measures.subspace_overlaps(run.final), top=1, form=".2f")
    axes.set(title="Overlap of task subspaces", xlabel="task", ylabel="task")
    return figure


def _per_task(
    runs: Sequence[Run], series: list[dict[str, list[float]]], xlabels: list[str]
) -> Figure:
    figure, (panels,) = _grid(1, len(xlabels), width=12 / max(len(xlabels), 2.3))
    for axes, title, xlabel in zip(panels, series[0], xlabels, strict=True):
        lines = []
        for index, (run, colour) in enumerate(zip(runs, _colours(len(runs)), strict=True)):
            style: dict[str, Any] = {"color": colour, "marker": _MARKERS[index % len(_MARKERS)]}
            lines += axes.plot(
                range(1, run.tasks + 1), series[index][title], markersize=3.5, **style
            )
        axes.set(title=title, xlabel=xlabel)
        _whole_ticks(axes.xaxis)
    if len(runs) > 1:
        _legend(panels[-1], lines, [run.name for run in runs], "run")
    return figure


def theorem(runs: Sequence[Run]) -> Figure:
    return _per_task(runs, [measures.theorem_quantities(run) for run in runs], 4 * ["task"])


def comparison(runs: Sequence[Run]) -> Figure:
    series = [
        {
            f"on the tasks so far: {run.measure.title}": [
                run.scores[k, : k + 1].mean().item() for k in range(run.tasks)
            ],
            f"final {run.measure.title}": run.scores[-1].tolist(),
        }
        for run in runs
    ]
    return _per_task(runs, series, ["after task", "task"])
