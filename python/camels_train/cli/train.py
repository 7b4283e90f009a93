"""`camels train`."""

import contextlib
import itertools
import shlex
from pathlib import Path
from typing import Any

import click

from camels_train import api
from camels_train.cli import _flags, _running, display, terminal
from camels_train.config.settings import FLAGS, NAMED_DATA, RESERVED, flag
from camels_train.errors import UserError


class _WithOptions(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from camels_train.cli.defaults import describe_options

        with formatter.section("The methods' own options, for --set"):
            formatter.write_dl(describe_options())


def _parse_option(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    name = name.replace("-", "_")
    if name in FLAGS:
        raise UserError(f"{name} has a flag of its own: use {flag(name)}.")
    if not value or name in RESERVED:
        raise UserError(f"--set takes NAME=NUMBER for one of the method's options, got {text!r}.")
    return name, value


def _default_folder(given: dict[str, Any], reuse: bool) -> Path:
    """A new folder named after the run, or with ``reuse`` the latest one of that name."""
    data, method, seed = (given.get(key, FLAGS[key].default) for key in ("data", "method", "seed"))
    scenario = given.get("scenario", FLAGS["scenario"].default if data in NAMED_DATA else None)
    parts = (
        scenario,
        Path(data).resolve().stem,
        method,
        "seeds" if "seeds" in given else f"seed{seed}",
    )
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


@click.command(cls=_WithOptions)
@_flags.setting_flags()
@click.option(
    "--set",
    "options",
    multiple=True,
    metavar="NAME=NUMBER",
    help="Change one of the method's own options. May be repeated.",
)
@click.option(
    "--seeds",
    type=int,
    help="Run this many seeds from --seed on, each in a folder seed-N, and show mean ± deviation.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The run's folder.  [default: a new one under runs/]",
)
@_flags.run_flags
def train(options: tuple[str, ...], out: Path | None, **flags: Any) -> None:
    """Learn a sequence of tasks, and write the scores to results.json.

    A default may depend on the data and on the method, as each flag says. Your own data gets those
    of the named sets if you permute or rotate it, but for --lr and --epochs. results.json records
    what was used, and a flag that has no effect is named in a warning.
    """
    given: dict[str, Any] = _flags.given(flags) | dict(map(_parse_option, options))
    reuse = flags["resume"] or flags["overwrite"]

    from camels_train.distributed import joined

    with joined() as ranks:
        path = out or ranks.on_leader(lambda: _default_folder(given, reuse))
        to_continue = f"--out {shlex.quote(str(path))} --resume"
        to_continue += " (in place of --overwrite)" if flags["overwrite"] else ""
        try:
            with _running.showing_progress(ranks.is_leader, to_continue) as callbacks:
                results: Any = api.train(out=path, **given, **callbacks)
        finally:
            if out is None and ranks.is_leader:
                with contextlib.suppress(OSError):
                    path.rmdir()  # only if nothing was written
    if not ranks.is_leader:
        return
    if "seeds" in given:
        click.echo(f"Results: {path / 'seed-*' / 'results.json'}")
        terminal.write_data([api.table(results)])
    else:
        display.show_results(results)
        click.echo(f"Results: {path / 'results.json'}")
