"""`camels undo`, `forget`, `rename` and `merge`."""

from pathlib import Path
from typing import Any

import click

from camels_train import api
from camels_train.cli import _flags, _running, display
from camels_train.config.settings import FOR_PREDICTING

_RUN = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.argument("run", type=_RUN)
@click.option("--drop", is_flag=True, help="Undo nothing, and remove what is kept for undoing.")
def undo(run: Path, drop: bool) -> None:
    """Take back the latest change of a run of `camels fit`, which then learns on from there.

    It reaches back one change, or as many as the run's --undo-depth, and never past a forgetting
    of rows.
    """
    if drop:
        dropped = api.drop_undo(run)
        click.echo("Removed what was kept for undoing." if dropped else "Nothing was kept to drop.")
        return
    with _running.showing_progress(True, None):
        results = api.undo(run)
    display.show_stage(results)


def _only_one(context: click.Context, parameter: click.Parameter, values: tuple[Any, ...]) -> Any:
    """Click would take the last of several, and the others would seem forgotten."""
    if len(values) > 1:
        raise click.BadParameter("give it once, and run the command again for each further one.")
    return values[0] if values else None


@click.command()
@click.argument("run", type=_RUN)
@click.option(
    "--data",
    multiple=True,
    callback=_only_one,
    type=click.Path(exists=True, path_type=Path),
    help="The rows to erase, in any form that the run learns from. Labels are optional.",
)
@click.option(
    "--class",
    "class_name",
    metavar="NAME",
    multiple=True,
    callback=_only_one,
    help="A class never to answer again.",
)
@click.option("--frozen", is_flag=True, help="With --data, drop an encoder that has adapted.")
@_flags.setting_flags(only=(*FOR_PREDICTING, "device"))
def forget(run: Path, **flags: Any) -> None:
    """Erase rows from a run of `camels fit`, or retire a class.

    Erasing also removes the earlier stages that held the rows, and cannot be undone. Rows that
    were never learned are counted, and change nothing.
    """
    with _running.showing_progress(True, None):
        results = api.forget(run, **_flags.given(flags))
    display.show_stage(results)


@click.command()
@click.argument("run", type=_RUN)
@click.argument("old")
@click.argument("new")
def rename(run: Path, old: str, new: str) -> None:
    """Rename the class OLD of a run of `camels fit`, or join it to NEW if that exists."""
    with _running.showing_progress(True, None):
        results = api.rename(run, old, new)
    display.show_stage(results)


@click.command()
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.argument("runs", metavar="RUN RUN...", type=_RUN, nargs=-1)
@click.option("--overwrite", is_flag=True, help="Replace OUT, once the new run is finished.")
def merge(out: Path, runs: tuple[Path, ...], overwrite: bool) -> None:
    """Join runs of `camels fit` into the new run OUT, without their rows.

    They need the same encoder or the same columns. Classes are matched by name.
    """
    with _running.showing_progress(True, None):
        results = api.merge(out, runs, overwrite=overwrite)
    display.show_stage(results)
