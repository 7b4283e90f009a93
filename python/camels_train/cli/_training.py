"""What `camels train` and `camels learn` share."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from camels_train.cli import display
from camels_train.config import DIGITS_DEFAULTS, flag, flag_fields
from camels_train.errors import UserError

if TYPE_CHECKING:
    from camels_train.runs import Request

Command = Callable[..., None]


def setting_flags(only: Collection[str] = ()) -> Callable[[Command], Command]:
    """A flag for each setting, or `only` some, whose defaults then come from a run."""

    def decorate(command: Command) -> Command:
        for field in reversed([f for f in flag_fields() if not only or f.name in only]):
            choices, digits = field.metadata["choices"], DIGITS_DEFAULTS.get(field.name)
            default = f"{field.default}; {digits} for digits" if digits else str(field.default)
            shown = f"  [default: {default}]" if default and not only else ""
            command = click.option(
                flag(field.name),
                is_flag=isinstance(field.default, bool),
                default=None,
                type=click.Choice(choices) if choices else type(field.default),
                help=field.metadata["help"] + shown,
            )(command)
        return command

    return decorate


def run_flags(command: Command) -> Command:
    for name, text in [
        ("--tensorboard", "Also log to the run's tensorboard folder."),
        ("--overwrite", "Replace the run that is there."),
        ("--resume", "Continue from the last epoch. Flags that are left out keep their values."),
    ]:
        command = click.option(name, is_flag=True, help=text)(command)
    return command


def given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def on_existing(resume: bool, overwrite: bool) -> Any:
    if resume and overwrite:
        raise UserError("Give --resume or --overwrite, not both.")
    return "resume" if resume else "overwrite" if overwrite else "refuse"


def run_and_show(request: "Request", to_continue: str) -> dict[str, Any]:
    from camels_train import runs

    if not request.team.is_leader:
        return runs.run(request)
    try:
        with display.progress() as (on_progress, on_note):
            results = runs.run(replace(request, on_progress=on_progress, on_note=on_note))
    except KeyboardInterrupt:
        click.echo(f"Interrupted. To continue, add: {to_continue}", err=True)
        raise SystemExit(130) from None
    display.show_results(results)
    click.echo(f"Results: {request.folder.results_file}")
    return results
