"""A flag for each setting."""

from collections.abc import Callable, Collection
from typing import Any

import click

from camels_train.config.fitting import FIT_FLAGS, FitSettings
from camels_train.config.settings import FLAGS, MODELS, flag
from camels_train.experiments import methods

Command = Callable[..., None]

# From Python these two may also be objects, so their settings list no choices.
_CHOICES = {"method": methods.NAMES, "model": MODELS}


class _WithDefaults(click.Option):
    """Finding the defaults loads torch, so that is left until the help is shown."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        from camels_train.cli.defaults import describe_defaults

        record = super().get_help_record(ctx)
        if record is None or not (defaults := describe_defaults(str(self.name))):
            return record
        return record[0], f"{record[1]}  [default: {defaults}]"


def setting_flags(only: Collection[str] = ()) -> Callable[[Command], Command]:
    """All of them, or `only` some, whose defaults then come from a run."""

    def decorate(command: Command) -> Command:
        for name in reversed([name for name in FLAGS if not only or name in only]):
            setting = FLAGS[name]
            choices = _CHOICES.get(name, setting.choices)
            command = click.option(
                flag(name),
                cls=click.Option if only else _WithDefaults,
                is_flag=setting.kind is bool,
                default=None,
                type=click.Choice(choices) if choices else setting.kind,
                help=setting.help,
            )(command)
        return command

    return decorate


def fit_flags(command: Command) -> Command:
    first = ("data", *FitSettings.declared())
    for name in reversed([*first, *(name for name in FIT_FLAGS if name not in first)]):
        setting = FIT_FLAGS[name]
        default = f"  [default: {setting.default}]" if setting.default else ""
        command = click.option(
            flag(name),
            is_flag=setting.kind is bool,
            default=None,
            type=click.Choice(setting.choices) if setting.choices else setting.kind,
            help=setting.help + default,
        )(command)
    return command


def run_flags(command: Command) -> Command:
    for name, text in [
        ("--tensorboard", "Also log to the run's tensorboard folder."),
        ("--overwrite", "Replace the run that is there, once the new one is finished."),
        ("--resume", "Continue from the last epoch. Flags that are left out keep their values."),
    ]:
        command = click.option(name, is_flag=True, help=text)(command)
    return command


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
