"""`camels history`."""

from pathlib import Path

import click

from camels_train import api
from camels_train.errors import UserError
from camels_train.report.cells import escaped


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--stage", type=int, help="Say all that this stage did.")
def history(run: Path, stage: int | None) -> None:
    """List the changes of a run of `camels fit`, the oldest first.

    A stage whose model is kept can be given as --stage to `camels predict` and `camels export`.
    """
    from camels_train.report.history import headline, model, on_undo, time

    entries = api.history(run)
    if stage is not None and not 1 <= stage <= len(entries):
        raise UserError(f"--stage is {stage}, and {run} has the stages 1 to {len(entries)}.")
    print(f"{'stage':>5}  {'time, UTC':16}  {'model':8}  change")
    for each in entries if stage is None else [entries[stage - 1]]:
        print(escaped(f"{each['stage']:5}  {time(each):16}  {model(each):8}  {headline(each)}"))
    print()
    for sentence in [on_undo(entries)] if stage is None else entries[stage - 1]["summary"]:
        print(escaped(sentence))
