"""The public names and the flags, as tests/released records them and as they are today."""

import dataclasses
import importlib
import inspect
import pkgutil
import sys
from unittest import mock

import click

import camels_ext
import camels_train
from camels_train.cli import camels


def _default(parameter):
    if parameter.default is parameter.empty:
        return ""
    is_sentinel = type(parameter.default) is object  # whose repr has an address
    return "=..." if is_sentinel else f"={parameter.default!r}"


def _parameters(function):
    return [
        f"{p.kind.name} {p.name}{_default(p)}"
        for p in inspect.signature(function).parameters.values()
    ]


def _members(name, value):
    if not inspect.isclass(value):
        return {name: _parameters(value)}
    found = {name: _parameters(value)}
    own = (base for base in value.__mro__ if base.__module__.startswith("camels_"))
    for key in {key for base in own for key in vars(base)}:
        member = getattr(value, key)
        if not key.startswith("_") or key in ("__len__", "__call__"):
            found[f"{name}.{key}"] = _parameters(member) if inspect.isfunction(member) else []
    if dataclasses.is_dataclass(value):
        found |= {f"{name}.{field.name}": [] for field in dataclasses.fields(value)}
    return found


def signatures(run):
    """Each public name's parameters. ``run`` is any finished one."""
    # The integrations only need their frameworks for a base class.
    frameworks = {
        "avalanche.core": mock.Mock(SupervisedPlugin=object),
        "lightning.pytorch": mock.Mock(Callback=object),
        "transformers": mock.Mock(Trainer=object),
        "transformers.trainer_utils": mock.Mock(),
    }
    found = {}
    with mock.patch.dict(sys.modules, frameworks):
        names = [m.name for m in pkgutil.walk_packages(camels_ext.__path__, "camels_ext.")]
        for name in ["camels_train", *(name for name in names if "._" not in name)]:
            module = importlib.import_module(name)
            for key in getattr(module, "__all__", ()):
                found |= _members(f"{name}.{key}", getattr(module, key))
    model = camels_train.load(run)
    found |= {f"camels_train.load().{key}": [] for key in dir(model) if not key.startswith("_")}
    found["camels_train.load().predict"] = _parameters(model.predict)
    found["camels_train.load().predict()"] = _parameters(type(model.predict("first.npz")))
    return dict(sorted(found.items()))


def flags():
    """What each flag and argument of each command takes."""
    found = {}
    for name, sub in camels.commands.items():
        for index, parameter in enumerate(sub.params):
            is_argument = isinstance(parameter, click.Argument)
            takes = "nothing" if getattr(parameter, "is_flag", False) else parameter.type.name
            for spelling in [f"argument {index + 1}"] if is_argument else parameter.opts:
                found[f"{name} {spelling}"] = {
                    "takes": takes,
                    "choices": sorted(getattr(parameter.type, "choices", ())),
                    "repeats": parameter.multiple or parameter.nargs == -1,
                    "required": parameter.required,
                }
    return found
