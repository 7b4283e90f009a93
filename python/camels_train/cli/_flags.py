"""A flag for each setting."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import click

from camels_train.config.fitting import FIT_FLAGS, FOR_EACH_STAGE, FitSettings
from camels_train.config.options import Option
from camels_train.config.serving import ServeSettings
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


def _with_flag(
    command: Command, name: str, setting: Option, cls: type[click.Option] = click.Option
) -> Command:
    """The flag gives None unless it is used, so that the call knows what the user chose."""
    choices = _CHOICES.get(name, setting.choices)
    return click.option(
        flag(name),
        cls=cls,
        is_flag=setting.kind is bool,
        default=None,
        type=click.Choice(choices) if choices else setting.kind,
        help=setting.help,
    )(command)


def setting_flags(only: Collection[str] = ()) -> Callable[[Command], Command]:
    """All of them, or `only` some, whose defaults then come from a run."""

    def decorate(command: Command) -> Command:
        for name in reversed([name for name in FLAGS if not only or name in only]):
            command = _with_flag(
                command, name, FLAGS[name], click.Option if only else _WithDefaults
            )
        return command

    return decorate


def fit_flags(command: Command) -> Command:
    for name in reversed(dict.fromkeys(["data", *FitSettings.declared(), *FIT_FLAGS])):
        setting = FIT_FLAGS[name]
        if setting.default:
            setting = replace(setting, help=f"{setting.help}  [default: {setting.default}]")
        command = _with_flag(command, name, setting)
    return command


def later_fit_flags(command: Command) -> Command:
    for name in reversed(FOR_EACH_STAGE):
        setting = FIT_FLAGS[name]
        setting = replace(setting, help=f"{setting.help} For a run of `camels fit`.")
        command = _with_flag(command, name, setting)
    return command


def serve_flags(command: Command) -> Command:
    for name, setting in reversed(ServeSettings.declared().items()):
        if setting.default:
            setting = replace(setting, help=f"{setting.help}  [default: {setting.default}]")
        command = _with_flag(command, name, setting)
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
