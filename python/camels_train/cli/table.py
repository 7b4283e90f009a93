"""`camels table`."""

from pathlib import Path
from typing import Any

import click

from camels_train import api
from camels_train.cli import terminal


@click.command()
@click.argument(
    "folders",
    metavar="RUN...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "csv", "latex"]),
    default="text",
    show_default=True,
)
def table(folders: tuple[Path, ...], form: Any) -> None:
    """Put runs in one table, as mean ± deviation over those that differ only in their seed.

    A folder stands for all runs in it and below it.
    """
    terminal.write_data([api.table(folders, format=form)])
