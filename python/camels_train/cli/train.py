"""`camels train`."""

import contextlib
import itertools
import shlex
from pathlib import Path
from typing import Any

import click

from camels_train.cli import _training
from camels_train.config import NAMED_DATA, Config, flag, flag_fields, make_config
from camels_train.errors import UserError


def _parse_option(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    name = name.replace("-", "_")
    if any(name == field.name for field in flag_fields()):
        raise UserError(f"{name} has a flag of its own: use {flag(name)}.")
    try:
        return name, float(value)
    except ValueError:
        raise UserError(f"--set takes NAME=NUMBER, got {text!r}.") from None


def _default_folder(given: dict[str, Any], reuse: bool) -> Path:
    """A new folder named after the run, or with ``reuse`` the latest one of that name."""
    config = make_config(given)
    scenario = given.get("scenario", Config.scenario if config.data in NAMED_DATA else None)
    parts = scenario, Path(config.data).resolve().stem, config.method, f"seed{config.seed}"
    name = "-".join(filter(None, parts))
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
@_training.setting_flags()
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
@_training.run_flags
def train(
    options: tuple[str, ...],
    out: Path | None,
    resume: bool,
    overwrite: bool,
    tensorboard: bool,
    **settings: Any,
) -> None:
    """Learn a sequence of tasks, and write the accuracies to results.json.

    A method may have defaults of its own, as its paper does, and your own data gets some to suit
    its size. results.json records what was used.
    """
    given = _training.given(settings) | dict(map(_parse_option, options))
    existing = _training.on_existing(resume, overwrite)
    if not resume:
        make_config(given)  # refuses a wrong flag before torch is imported

    from camels_train.runs import Request
    from camels_train.storage import RunFolder
    from camels_train.team import joined

    with joined() as team:
        path = out or team.on_leader(lambda: _default_folder(given, reuse=resume or overwrite))
        request = Request(given, RunFolder(path), existing, tensorboard=tensorboard, team=team)
        try:
            _training.run_and_show(request, f"--out {shlex.quote(str(path))} --resume")
        finally:
            if out is None and team.is_leader:
                with contextlib.suppress(OSError):
                    path.rmdir()  # only if nothing was written
