"""`camels serve`."""

from pathlib import Path
from typing import Any

import click

from camels_train import api
from camels_train.cli import _flags, terminal


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@_flags.serve_flags
def serve(run: Path, **flags: Any) -> None:
    """Keep RUN's model in memory, and predict, learn, forget and undo over HTTP.

    Changes need a token, and so does every request on any address but loopback. The routes are
    described at /docs.
    """
    api.serve(run, on_note=terminal.tell, **_flags.given(flags))
