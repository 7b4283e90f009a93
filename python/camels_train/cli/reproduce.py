"""`camels reproduce`."""

import json
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import click
from rich import box
from rich.table import Table

from camels_train.cli import _flags, display, terminal
from camels_train.config.settings import FLAGS, Settings, without_folders
from camels_train.errors import UserError
from camels_train.experiments.presets import Benchmark, load_experiments
from camels_train.experiments.scores import Score, as_csv
from camels_train.report.cells import mean_and_deviation

Results = dict[str, Any] | None
Searched = dict[str, list[float]]  # for each method, its candidates' scores


def _with_precision(benchmark: Benchmark, overrides: Settings) -> Settings:
    from camels_ext.backends import has_bfloat16
    from camels_train.devices import resolve_device

    if benchmark.bfloat16 and has_bfloat16(resolve_device(overrides["device"])):
        return {"precision": "bfloat16"} | overrides
    return overrides


def _run(plan: dict[Path, Settings], jobs: int) -> dict[Path, Results]:
    from camels_train.experiments.pool import run_all

    outcomes = {}
    terminal.tell(f"{len(plan)} runs; any that are finished are read back.")
    for path, results in run_all(list(plan.items()), jobs):
        outcomes[path] = results
        score = "diverged" if results is None else f"{results['average_accuracy']:.2%}"
        terminal.tell(f"[{len(outcomes)}/{len(plan)}] {path}: {score}")
    return outcomes


def table_by_task(benchmark: Benchmark, scores: list[Score], spread: bool) -> list[list[str]]:
    """With its header, and the published rows. ``spread`` adds each task's deviation."""
    tasks = benchmark.settings["tasks"]
    lines, blanks = [["method", *(f"task {t + 1}" for t in range(tasks)), "average"]], [""] * tasks
    for name in dict.fromkeys([*(score.row for score in scores), *benchmark.published]):
        runs = [score for score in scores if score.row == name]
        if not all(run.accuracies for run in runs):
            lines.append([name, *blanks, "diverged"])
        elif runs:
            by_task = zip(*(run.accuracies for run in runs), strict=True)
            cells = [mean_and_deviation(each if spread else [fmean(each)], 1) for each in by_task]
            lines.append([name, *cells, mean_and_deviation([run.average for run in runs])])
        if figures := benchmark.published.get(name):
            cells = [f"{figure:.1f}" for figure in figures[:-1]]
            lines.append([f"{name}, published", *(cells or blanks), f"{figures[-1]:.2f}"])
    return lines


def _reproduce(benchmark: Benchmark, out: Path, seeds: int, overrides: Settings, jobs: int) -> None:
    from camels_train.store.files import write_atomically

    overrides = _with_precision(benchmark, overrides)
    rows = benchmark.rows()
    runs = {out / f"{row}-seed{seed}": (row, seed) for seed in range(seeds) for row in rows}
    plan = {path: rows[row] | {"seed": seed} | overrides for path, (row, seed) in runs.items()}
    outcomes = _run(plan, jobs)
    scores = [
        Score.of_run(row, without_folders(plan[path]), outcomes[path])
        for path, (row, _) in runs.items()
    ]
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(out / "table.csv", as_csv(scores).encode())

    settings = benchmark.settings | overrides
    scored_on = "validation" if settings.get("validation") else "test"
    click.echo(
        f"\n{benchmark.title}. Data {settings['data']}, buffer {settings['buffer']}, epochs "
        f"{settings['epochs']}, seeds {seeds}. Final {scored_on} accuracy, %."
    )
    header, *lines = table_by_task(benchmark, scores, spread=True)
    table = Table(*header, box=box.MARKDOWN)
    for line in lines:
        table.add_row(*line)
    display.print_table(table)
    if streams := [r["boundaries"] for r in outcomes.values() if r and "boundaries" in r]:
        display.show_boundaries(streams)
    terminal.tell(f"Wrote {out / 'table.csv'}")


def _search(benchmark: Benchmark, out: Path, overrides: Settings, jobs: int) -> Searched:
    plans = {
        name: {out / "search" / f"{name}-{i}": c for i, c in enumerate(benchmark.candidates(name))}
        for name in benchmark.chosen
    }
    overrides = _with_precision(benchmark, overrides)
    outcomes = _run({p: c | overrides for plan in plans.values() for p, c in plan.items()}, jobs)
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
@click.option(
    "--precision",
    type=click.Choice(FLAGS["precision"].choices),
    help="[default: float32; on CIFAR-10, bfloat16 if the device has instructions for it]",
)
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

    Each table is also written to a table.csv under --out. Started again, it skips the runs that
    are finished and resumes the others.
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
