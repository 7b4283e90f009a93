"""`camels report`."""

from pathlib import Path

import click


@click.command()
@click.argument(
    "folders",
    metavar="RUN...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write.  [default: RUN/report for one run, ./report for several]",
)
def report(folders: tuple[Path, ...], out: Path | None) -> None:
    """Write a self-contained HTML page, and its figures as PNG. Several runs are compared."""
    from camels_train.experiments.runs.folder import RunFolder
    from camels_train.report.page import write_report

    default = folders[0] / "report" if len(folders) == 1 else Path("report")
    click.echo(f"Report: {write_report(folders, out or default)}")
    for folder in folders:
        for stage in RunFolder(folder).later_stages().values():
            if stage.path not in folders:
                click.echo(f"{stage.path} is not in it. Name it as a further RUN to add it.")
