"""`camels fit`."""

from pathlib import Path
from typing import Any

import click

from camels_train import api
from camels_train.cli import _flags, _running, display


@click.command()
@click.argument("run", type=click.Path(file_okay=False, path_type=Path))
@_flags.fit_flags
@click.option("--overwrite", is_flag=True, help="Replace the run, once the new one is finished.")
def fit(run: Path, **flags: Any) -> None:
    """Start a model in the folder RUN, from images, text, a table or embeddings.

    It is a closed-form head, on a pretrained encoder for images and text. `camels learn` adds
    further data, and the head then is about what it would be had it seen all data at once. Without
    --adapt, the encoder is frozen and no sample is stored.
    """
    from camels_train.distributed import joined

    with joined() as ranks, _running.showing_progress(ranks.is_leader, None) as callbacks:
        results = api.fit(run, **_flags.given(flags), **callbacks)
    if ranks.is_leader:
        display.show_stage(results)
