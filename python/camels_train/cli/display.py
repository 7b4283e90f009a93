"""What the commands show in the terminal."""

import contextlib
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table

from camels_train.metrics import measure_of
from camels_train.progress import listener
from camels_train.report.cells import escaped


def print_table(table: Table) -> None:
    """Prints every digit: a table that is wider than the terminal wraps, and is never cut."""
    Console(markup=False, emoji=False, color_system=None, width=10_000).print(table)


def print_rows(rows: list[list[str]]) -> None:
    """The first is the header."""
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False)
    for place, heading in enumerate(rows[0]):
        table.add_column(escaped(heading), justify="right" if place else "left")
    for row in rows[1:]:
        table.add_row(*map(escaped, row))
    print_table(table)


def show_stage(results: Any) -> None:
    """Of a run of `camels fit`."""
    from camels_train.learner.summary import sentences

    print("\n".join([*sentences(results), f"Model: {results.folder}"]))


@contextlib.contextmanager
def progress() -> Iterator[dict[str, Any]]:
    """A bar on a terminal, and a line for each task in a log. Gives the callbacks that feed it."""
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        row = bar.add_task("loading", total=None)

        def update(progress: tuple[int, int, float, float]) -> None:
            task, tasks, done, loss = progress
            description = f"task {task + 1}/{tasks}  loss {loss:.3f}"
            if bar.tasks[row].finished:  # by reading, whose speed says nothing about training
                bar.reset(row)
            bar.update(row, completed=task + done, total=tasks, description=description)
            if done == 1 and not console.is_terminal:
                console.print(description)

        def update_step(step: str, done: int, total: int) -> None:
            if bar.tasks[row].finished:
                bar.reset(row)
            description = f"{escaped(step)} {done:,}/{total:,}"
            bar.update(row, completed=done, total=total, description=description)

        token = listener.set(update_step)
        try:
            yield {"on_progress": update, "on_note": lambda note: console.print(escaped(note))}
        finally:
            listener.reset(token)


def show_boundaries(runs: list[dict[str, list[int]]]) -> None:
    counts = (f"{sum(len(run[key]) for run in runs)} {key}" for key in ("true", "missed", "false"))
    longest = max((delay for run in runs for delay in run["delays"]), default=0)
    print(f"Boundaries: {', '.join(counts)}; longest delay {longest} steps")


def show_results(results: Mapping[str, Any]) -> None:
    measure = measure_of(results)
    config, matrix = results["config"], results[measure.matrix]
    protocol = f", {config['protocol']} protocol" if config["scenario"] == "split" else ""
    scored_on = "validation" if config["validation"] else "test"
    scenario = "" if config["scenario"] == "given" else f"{config['scenario']} "
    title = f"{config['method']} on {scenario}{config['data']}{protocol}"
    first = results["earlier_tasks"] + 1
    print(f"{title}: {scored_on} {measure.title}")
    rows = [["after", *(str(first + task) for task in range(len(matrix[0]))), "mean"]]
    for task, row in enumerate(matrix):
        seen = row[: task + 1]
        cells = [measure.number(score, 1) for score in seen] + [""] * (len(row) - len(seen))
        rows.append([f"task {first + task}", *cells, measure.number(sum(seen) / len(seen), 1)])
    print_rows(rows)
    if config["scenario"] in ("split", "given"):
        for task, name in enumerate(results["task_names"], start=first):
            print(f"task {task}: {textwrap.shorten(escaped(name), 90, placeholder=' ...')}")
    summary = f"Average {measure.name} {measure.amount(results[measure.average])}"
    if len(matrix) > 1:
        transfer = results["backward_transfer"]
        summary += f", forgetting {measure.amount(results['forgetting'])}"
        summary += f", backward transfer {'+' if transfer >= 0 else ''}{measure.amount(transfer)}"
    print(summary + (" (this stage's tasks only)" if first > 1 else ""))
    if measure.ahead in results and len(matrix) > 1:
        ahead = measure.amount(results[measure.ahead])
        print(f"Each stage, tested before the next was learned: {measure.name} {ahead}")
    if "boundaries" in results:
        show_boundaries([results["boundaries"]])
    print(f"Back end: {results['backend']} ({results['backend_detail']})")
