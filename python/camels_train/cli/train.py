"""`camels train`."""

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from camels_train.cli import display
from camels_train.config import DIGITS_DEFAULTS, Config, flag, flag_fields, make_config
from camels_train.errors import UserError


def _config_options(command: Callable[..., None]) -> Callable[..., None]:
    for field in reversed(flag_fields()):
        choices = field.metadata["choices"]
        digits = (
            f"; {DIGITS_DEFAULTS[field.name]} for digits" if field.name in DIGITS_DEFAULTS else ""
        )
        command = click.option(
            flag(field.name),
            is_flag=isinstance(field.default, bool),
            default=None,
            type=click.Choice(choices) if choices else type(field.default),
            help=f"{field.metadata['help']}  [default: {field.default}{digits}]",
        )(command)
    return command


def _parse_option(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    name = name.replace("-", "_")
    if any(name == field.name for field in flag_fields()):
        raise UserError(f"{name} has a flag of its own: use {flag(name)}.")
    try:
        return name, float(value)
    except ValueError:
        raise UserError(f"--set takes NAME=NUMBER, got {text!r}.") from None


def _default_folder(config: Config, reuse: bool) -> Path:
    """A new folder named after the run, or with ``reuse`` the latest one of that name."""
    name = f"{config.scenario}-{Path(config.data).stem}-{config.method}-seed{config.seed}"
    paths = (Path("runs") / (name if n == 1 else f"{name}-{n}") for n in itertools.count(1))
    if reuse:
        return [Path("runs") / name, *itertools.takewhile(Path.exists, paths)][-1]
    while True:
        path = next(paths)
        try:
            path.mkdir(parents=True)  # claims the name, against runs that start together
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"Could not make {path} ({error.strerror}). Give --out.") from error
        return path


@click.command()
@_config_options
@click.option(
    "--set",
    "options",
    multiple=True,
    metavar="NAME=NUMBER",
    help="Change one of the method's own options. May be repeated.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The run's folder.  [default: a new one under runs/]",
)
@click.option("--resume", is_flag=True, help="Continue the run in --out from its last epoch.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
def train(
    options: tuple[str, ...], out: Path | None, resume: bool, overwrite: bool, **settings: Any
) -> None:
    """Learn a sequence of tasks, and write the accuracies to results.json.

    A method may have defaults of its own, as its paper does. results.json records what was used.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    config = make_config(given | dict(map(_parse_option, options)))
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
    if resume and not folder.holds_a_run():
        click.echo(f"{folder.path} holds nothing to resume, so the run starts afresh.", err=True)
    try:
        with display.progress(config.tasks) as on_progress:
            results = runs.run(config, folder, resume, on_progress)
    except KeyboardInterrupt:
        click.echo(f"Interrupted. To continue, add: --out {folder.path} --resume", err=True)
        raise SystemExit(130) from None
    finally:
        if out is None:
            with contextlib.suppress(OSError):
                folder.path.rmdir()  # only if nothing was written
    display.show_results(results)
    click.echo(f"Results: {folder.results_file}")
