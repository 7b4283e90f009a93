"""`camels evaluate`."""

from pathlib import Path
from typing import Any

import click

from camels_train import api
from camels_train.cli import _flags, display
from camels_train.config.settings import FOR_PREDICTING
from camels_train.errors import UserError
from camels_train.report.cells import escaped


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A CSV file for the scores of each class, which are then not shown.",
)
@click.option("--overwrite", is_flag=True, help="Replace that file if it exists.")
@click.option("--last", type=int, metavar="N", help="Score only the newest N stages.")
@_flags.setting_flags(only=(*FOR_PREDICTING, "device"))
def evaluate(
    run: Path, data: Path, out: Path | None, overwrite: bool, last: int | None, **flags: Any
) -> None:
    """Score every stage of RUN on labelled DATA, class by class, to see what it has forgotten.

    Of data with splits, the test part is used. `camels report` then shows the scores too.
    """
    if out and out.exists() and not overwrite:
        raise UserError(f"{out} exists. Replace it with --overwrite, or choose another name.")

    from camels_train.report import evaluation
    from camels_train.store.files import write_atomically

    with display.progress():
        found = api.evaluate(run, data, last=last, **_flags.given(flags))
    print(escaped(evaluation.title(found)))
    if out:
        write_atomically(out, evaluation.as_csv(found).encode(errors="replace"))
    stages = evaluation.shown_stages(found)
    if not out and (rows := evaluation.by_class(found, stages)):
        display.print_rows(rows)
    display.print_rows(evaluation.overview(found, stages))
    for sentence in evaluation.findings(found):
        print(escaped(sentence))
