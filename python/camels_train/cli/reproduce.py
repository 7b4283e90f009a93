"""`camels reproduce`."""

import json
import warnings
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.table import Table

from camels_train.cli import _flags, display
from camels_train.errors import UserError
from camels_train.experiments.presets import Benchmark, Settings, load_experiments
from camels_train.report.cells import mean_and_deviation

Results = dict[str, Any] | None
Scores = dict[str, list[float]]  # for each method, those of its candidates


def _run(plan: dict[Path, Settings], overrides: Settings, jobs: int) -> dict[Path, Results]:
    from camels_train.experiments.pool import run_all

    outcomes = {}
    click.echo(f"{len(plan)} runs; any that are finished are read back.", err=True)
    for path, results in run_all([(path, own | overrides) for path, own in plan.items()], jobs):
        outcomes[path] = results
        score = "diverged" if results is None else f"{results['average_accuracy']:.2%}"
        click.echo(f"[{len(outcomes)}/{len(plan)}] {path}: {score}", err=True)
    return outcomes


def _show(benchmark: Benchmark, rows: dict[str, list[Results]], settings: Settings) -> None:
    tasks, seeds = settings["tasks"], len(next(iter(rows.values())))
    scored_on = "validation" if settings.get("validation") else "test"
    table = Table(box=box.MARKDOWN)
    for heading in ("method", *(f"task {task + 1}" for task in range(tasks)), "average"):
        table.add_column(heading)
    for name in {**rows, **benchmark.published}:
        finished = [results for results in rows.get(name, []) if results is not None]
        if len(finished) < len(rows.get(name, [])):
            table.add_row(name, *[""] * tasks, "diverged")
        elif finished:
            per_task = zip(*(results["accuracy_matrix"][-1] for results in finished), strict=True)
            average = mean_and_deviation(tuple(r["average_accuracy"] for r in finished), 2)
            table.add_row(name, *(mean_and_deviation(task, 1) for task in per_task), average)
        if figures := benchmark.published.get(name):
            cells = [f"{figure:.1f}" for figure in figures[:-1]]
            cells = cells if len(cells) == tasks else [""] * tasks
            table.add_row(f"{name}, published", *cells, f"{figures[-1]:.2f}")
    click.echo(
        f"\n{benchmark.title}. Data {settings['data']}, buffer {settings['buffer']}, epochs "
        f"{settings['epochs']}, seeds {seeds}. Final {scored_on} accuracy, %."
    )
    display.print_table(table)
    if streams := [
        r["boundaries"] for row in rows.values() for r in row if r and "boundaries" in r
    ]:
        display.show_boundaries(streams)


def _reproduce(benchmark: Benchmark, out: Path, seeds: int, overrides: Settings, jobs: int) -> None:
    rows = benchmark.rows()
    paths = {name: [out / f"{name}-seed{seed}" for seed in range(seeds)] for name in rows}
    plan = {
        paths[name][seed]: rows[name] | {"seed": seed} for seed in range(seeds) for name in rows
    }
    outcomes = _run(plan, overrides, jobs)
    results = {name: [outcomes[path] for path in paths[name]] for name in rows}
    _show(benchmark, results, benchmark.settings | overrides)


def _search(benchmark: Benchmark, out: Path, overrides: Settings, jobs: int) -> Scores:
    plans = {
        name: {out / "search" / f"{name}-{i}": c for i, c in enumerate(benchmark.candidates(name))}
        for name in benchmark.chosen
    }
    outcomes = _run({p: c for plan in plans.values() for p, c in plan.items()}, overrides, jobs)
    return {
        name: [(outcomes[path] or {}).get("average_accuracy", 0) for path in plan]
        for name, plan in plans.items()
    }


def _tune(benchmarks: list[Benchmark], out: Path, overrides: Settings, jobs: int) -> None:
    searched = [(b, _search(b, out / b.name, overrides, jobs)) for b in benchmarks if b.search]
    if not searched:
        raise UserError("This experiment takes its settings from another, and has no search.")
    for benchmark, found in searched:
        click.echo(f"\n[benchmarks.{benchmark.name}.chosen]")
        for name, scores in found.items():
            judges = [each[name] for _, each in searched] if name in benchmark.shared else [scores]
            totals = [sum(candidate) for candidate in zip(*judges, strict=True)]
            best = benchmark.search[name][totals.index(max(totals))]
            line = ", ".join(f"{key} = {json.dumps(value)}" for key, value in best.items())
            click.echo(f"{name} = {{ {line} }}  # {', '.join(f'{100 * s:.2f}' for s in scores)}")


@click.command()
@click.argument("experiment", type=click.Choice(list(load_experiments())))
@click.option("--data", help="Other data than the preset's, such as a folder of CIFAR-10 images.")
@click.option("--data-dir", default="data", show_default=True, help="Where data sets are kept.")
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda, cuda:N or mps.")
@click.option("--seeds", type=click.IntRange(min=1), help="How many.  [default: the preset's]")
@click.option("--epochs", type=click.IntRange(min=1), help="Per task.  [default: the preset's]")
@click.option(
    "--buffer", type=click.IntRange(min=0), help="Stored samples.  [default: the preset's]"
)
@click.option(
    "--jobs", type=click.IntRange(min=1), default=1, help="Runs at once, on one thread each."
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="runs/reproduce",
    show_default=True,
    help="Holds a folder for each run.",
)
@click.option("--tune", is_flag=True, help="Run the search on validation data instead.")
def reproduce(
    experiment: str, seeds: int | None, jobs: int, out: Path, tune: bool, **flags: Any
) -> None:
    """Run one of the paper's experiments, and print its table beside the paper's figures.

    Started again, it skips the runs that are finished and resumes the others.
    """
    from camels_train.data import limits

    limits.check_flag("--seeds", seeds or 1, limits.SEEDS)
    overrides = _flags.given(flags)
    benchmarks = load_experiments()[experiment]
    if tune:
        if seeds is not None:
            warnings.warn("--seeds is not used with --tune, which has one seed.", stacklevel=1)
        _tune(benchmarks, out, overrides, jobs)
        return
    for benchmark in benchmarks:
        _reproduce(benchmark, out / benchmark.name, seeds or benchmark.seeds, overrides, jobs)
