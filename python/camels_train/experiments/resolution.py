"""Completing the settings that a user gave, and checking them.

Later ones win: a flag's default, the recipe, what suits the data, the method's defaults, the user.
"""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from camels_ext.recipes import recipe
from camels_train.config.options import REQUIRED, Options
from camels_train.config.settings import (
    FLAGS,
    FROM_PYTHON,
    METHOD_GROUPS,
    MODELS,
    RESERVED,
    DataSettings,
    ModelSettings,
    ScenarioSettings,
    Settings,
    TrainingSettings,
    label,
    shown,
)
from camels_train.errors import UserError
from camels_train.experiments.methods.base import Method

# The defaults suit MNIST. The bundled digits are forty times fewer, and need more and larger steps.
FOR_DIGITS: Settings = {"epochs": 20, "lr": 1e-3}
FOR_OWN_DATA: Settings = {"lr": 1e-3}
STEPS_PER_TASK, _FEWEST_EPOCHS, _MOST_EPOCHS = 300, 2, 100


class DataSize(NamedTuple):
    samples: int
    classes: int  # 1 for a numeric target
    tasks: int  # that the data names itself


@dataclass(frozen=True)
class Config:
    """A run's complete settings. Each part of the trainer is handed just its own group."""

    settings: Settings
    data: DataSettings
    scenario: ScenarioSettings
    model: ModelSettings
    training: TrainingSettings
    method: type[Method]
    options: Options  # the method's


def from_recipe(name: str, use: Literal["own-data", "benchmark"]) -> Settings:
    row = recipe(name, use)
    return {
        "lambda_man": row.lambda_man,
        "lambda_orth": row.lambda_orth,
        "lambda_anchor": row.lambda_anchor,
        "replay_batch": row.replay_batch,
        "memory_select": "coverage" if row.cover else "random",
        "old_class_margin": row.margin,
    }


def _defaults_of(method: type[Method]) -> Settings:
    """The defaults that a method gives to flags. It also checks how the options are declared."""
    for base in method.__mro__:
        if issubclass(base, Method) and not issubclass(method.Options, base.Options):
            raise UserError(f"{method.__name__}.Options must inherit {base.__name__}.Options.")
    groups = [group for group in METHOD_GROUPS if issubclass(method.Options, group)]
    inherited = {name for group in groups for name in group.declared()}
    restated = {}
    for name, own in method.Options.declared().items():
        if name not in inherited and (name in FLAGS or name in RESERVED):
            raise UserError(
                f"{method.__name__}.Options.{name} has the name of a setting. Rename it."
            )
        if name in inherited and own.default != FLAGS[name].default:
            restated[name] = own.default
    return restated | dict(method.defaults)


def check_each(settings: Mapping[str, Any], method: type[Method]) -> Settings:
    """Each value in its setting's own type. ``settings`` must name the method."""
    declared = method.Options.declared() | FLAGS
    for name in settings:
        if name not in declared:
            own = ", ".join(sorted(declared.keys() - FLAGS.keys())) or "none"
            similar = difflib.get_close_matches(name, declared, 1)
            guess = f" Did you mean {similar[0]}?" if similar else ""
            raise UserError(
                f"{shown(settings['method'])} has no option {name!r}. Its options: {own}.{guess}"
            )
    return {name: declared[name].checked(label(name), value) for name, value in settings.items()}


def resolve(given: Settings, method: type[Method], own_data: DataSize | None = None) -> Config:
    """With ``own_data``, the defaults suit data of that size instead of the named sets."""
    defaults = _defaults_of(method)
    declared = method.Options.declared() | FLAGS
    given = check_each(given, method)
    for_digits = FOR_DIGITS if given.get("data", FLAGS["data"].default) == "digits" else {}
    for_data = for_digits if own_data is None else _suited_to(own_data, given)
    # Permuting or rotating a user's data makes a benchmark of it.
    is_own = for_data.get("scenario") in ("split", "given")
    chosen = {
        **{name: each.default for name, each in declared.items()},
        **from_recipe(method.recipe, "own-data" if is_own else "benchmark"),
        **for_data,
        **defaults,
        # A stream cannot have the decay that a method prefers.
        **({"lr_schedule": "constant"} if given.get("stream") else {}),
        **given,
    }
    for name, value in chosen.items():
        if value is REQUIRED:
            raise UserError(f"{label(name)} has no default, and must be given.")
    settings = check_each(chosen, method)
    if own_data is not None and "epochs" not in {*given, *defaults}:
        settings["epochs"] = epochs_for(own_data.samples, settings)
    _check_together(settings)
    return Config(
        settings,
        DataSettings.pick(settings),
        ScenarioSettings.pick(settings),
        ModelSettings.pick(settings),
        TrainingSettings.pick(settings),
        method,
        method.Options.pick(settings),
    )


def epochs_for(samples: int, settings: Settings) -> int:
    is_divided = settings["scenario"] in ("split", "given")
    steps = math.ceil(samples / (settings["tasks"] if is_divided else 1) / settings["batch_size"])
    return min(max(math.ceil(STEPS_PER_TASK / steps), _FEWEST_EPOCHS), _MOST_EPOCHS)


def _suited_to(data: DataSize, given: Settings) -> Settings:
    scenario = given.get("scenario", "given" if data.tasks or data.classes == 1 else "split")
    tasks = {
        "split": {"tasks": min(max(data.classes // 2, 1), FLAGS["tasks"].default)},
        "given": {"tasks": max(data.tasks, 1)},
    }
    return FOR_OWN_DATA | {"scenario": scenario} | tasks.get(scenario, {})


def _check_together(settings: Settings) -> None:
    model, stream = settings["model"], settings["stream"]
    if model not in MODELS and not model.startswith(FROM_PYTHON):
        raise UserError(f"--model must be one of {', '.join(MODELS)}, got {model}.")
    if settings["momentum"] and settings["optimizer"] != "sgd":
        raise UserError("--momentum is for --optimizer sgd.")
    if settings["memory_select"] == "coverage" and settings["memory_fill"] == "step":
        raise UserError(
            "--memory-select coverage compares a whole task: it needs --memory-fill task."
        )
    if stream and settings["lr_schedule"] != "constant":
        raise UserError("--stream needs --lr-schedule constant: a decay gives the tasks away.")
    if stream and settings["protocol"] == "task":
        raise UserError("--stream gives no task ids, so it needs --protocol class or domain.")
