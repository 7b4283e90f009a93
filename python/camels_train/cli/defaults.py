"""The defaults for --help. They come from resolving settings, as a run's own do."""

import functools
from typing import Any

from camels_train.config.settings import FLAGS, METHOD_GROUPS, Settings
from camels_train.experiments import methods
from camels_train.experiments.resolution import STEPS_PER_TASK, DataSize, resolve

_SUITED_TO_OWN_DATA = {
    "scenario": "given or split",
    "tasks": "as many as it names, or up to 5",
    "epochs": f"enough for about {STEPS_PER_TASK} steps",
}


@functools.cache
def _resolved(method: str) -> dict[str, Settings]:
    """For each kind of data."""

    def for_data(data: str, size: DataSize | None = None) -> Settings:
        return resolve({"data": data, "method": method}, methods.load(method), size).settings

    own = for_data("own.csv", DataSize(samples=1, classes=2, tasks=0)) | _SUITED_TO_OWN_DATA
    return {"": for_data("mnist"), "digits": for_data("digits"), "your own data": own}


def _text(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _by_data(name: str, method: str) -> str:
    values = {data: _text(settings[name]) for data, settings in _resolved(method).items()}
    others = [f"{data}: {value}" for data, value in values.items() if value != values[""]]
    return f"{values['']} ({'; '.join(others)})" if others else values[""]


def describe_defaults(name: str) -> str:
    if FLAGS[name].kind is bool:
        return ""
    if name in ("data", "method"):
        return str(FLAGS[name].default)
    is_the_methods = any(name in group.declared() for group in METHOD_GROUPS)
    usual, others = _by_data(name, FLAGS["method"].default), dict[str, list[str]]()
    for method in methods.NAMES:
        is_used = not is_the_methods or name in methods.load(method).Options.declared()
        if is_used and (own := _by_data(name, method)) != usual:
            others.setdefault(own, []).append(method)
    return "; ".join([usual, *(f"{', '.join(names)}: {own}" for own, names in others.items())])


def describe_options() -> list[tuple[str, str]]:
    """What --set takes."""
    return [
        (f"{method} {name}", f"{option.help}  [default: {_by_data(name, method)}]")
        for method in methods.NAMES
        for name, option in methods.load(method).Options.declared().items()
        if name not in FLAGS
    ]
