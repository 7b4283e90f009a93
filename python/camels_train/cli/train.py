"""`camels train`."""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from camels_train.cli import display
from camels_train.config import Config, flag
from camels_train.errors import UserError


def _config_options(command: Callable[..., None]) -> Callable[..., None]:
    for field in reversed(dataclasses.fields(Config)):
        choices = field.metadata["choices"]
        command = click.option(
            flag(field.name),
            type=click.Choice(choices) if choices else type(field.default),
            default=field.default,
            show_default=True,
            help=field.metadata["help"],
        )(command)
    return command


def _default_folder(config: Config, reuse: bool) -> Path:
    """A new folder named after the run, or with ``reuse`` the latest one of that name."""
    name = f"{config.scenario}-{Path(config.data).stem}-{config.method}-seed{config.seed}"
    latest = None
    for number in itertools.count(1):
        path = Path("runs") / (name if number == 1 else f"{name}-{number}")
        if not path.exists():
            break
        latest = path
    return latest if reuse and latest else path


@click.command()
@_config_options
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The run's folder.  [default: a new one under runs/]",
)
@click.option("--resume", is_flag=True, help="Continue the run in --out from its last epoch.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
def train(out: Path | None, resume: bool, overwrite: bool, **settings: Any) -> None:
    """Learn a sequence of tasks, and write the accuracies to results.json."""
    config = Config(**settings)
    if resume and overwrite:
        raise UserError("Give --resume or --overwrite, not both.")

    from camels_train import runs
    from camels_train.storage import RunFolder

    folder = RunFolder(out or _default_folder(config, reuse=resume or overwrite))
    if folder.holds_a_run() and not (resume or overwrite):
        raise UserError(
            f"{folder.path} already holds a run. Continue it with --resume, replace it with "
            "--overwrite, or choose another --out."
        )
    try:
        with display.progress(config.tasks) as on_progress:
            results = runs.run(config, folder, resume, on_progress)
    except KeyboardInterrupt:
        click.echo(f"Interrupted. To continue, add: --out {folder.path} --resume", err=True)
        raise SystemExit(130) from None
    display.show_results(results)
    click.echo(f"Results: {folder.results_file}")
