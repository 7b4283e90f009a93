"""`camels export`."""

from pathlib import Path

import click

from camels_train import api


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write.  [default: RUN/model.onnx]",
)
@click.option("--stage", type=int, help="The stage to export, from 1.  [default: the newest]")
@click.option("--overwrite", is_flag=True, help="Replace that file if it exists.")
def export(run: Path, out: Path | None, stage: int | None, overwrite: bool) -> None:
    """Write one ONNX file, with class names and preprocessing, to be served without camels."""
    click.echo(f"Model: {api.export(run, out, stage=stage, overwrite=overwrite)}")
