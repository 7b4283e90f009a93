"""Deciding a run's settings, from the flags, its data, and any checkpoint or earlier stage."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from camels_train.config import NAMED_DATA, Config, flag, flag_fields, make_config
from camels_train.data import Dataset, InputFormat, load_dataset
from camels_train.errors import UserError

Settings = dict[str, Any]
Checkpoint = dict[str, Any]

# These may change when a run is resumed, as they leave the experiment the same.
FREE_ON_RESUME = {"data_dir", "device", "image_cache"}
_STEPS_PER_TASK, _FEWEST_EPOCHS, _MOST_EPOCHS = 300, 2, 100


def check_same_settings(
    given: Settings, stored: Settings, path: Path, free: Collection[str] = FREE_ON_RESUME
) -> None:
    before = Config(**stored).settings
    flags = {field.name for field in flag_fields()}
    differences = [
        f"{flag(name) if name in flags else name} was {before.get(name)} and is now {value}"
        for name, value in given.items()
        if value != before.get(name) and name not in free
    ]
    if differences:
        raise UserError(
            f"{path} holds a run with other settings: {'; '.join(differences)}. "
            "Restore them, or start a new run."
        )


def _load(config: Config, earlier: Checkpoint | None) -> Dataset:
    if earlier is None:
        return load_dataset(config)
    return load_dataset(config, InputFormat(**earlier["inputs"]), earlier["output_names"])


def _epochs(config: Config, dataset: Dataset, tasks: int) -> int:
    is_divided = config.scenario in ("split", "given")
    steps = math.ceil(len(dataset.train) / (tasks if is_divided else 1) / config.batch_size)
    return min(max(math.ceil(_STEPS_PER_TASK / steps), _FEWEST_EPOCHS), _MOST_EPOCHS)


def _suited_to(dataset: Dataset, given: Settings) -> Settings:
    """Defaults for a user's own data."""
    suited: Settings = {"scenario": "given" if dataset.task_names else "split", "lr": 1e-3}
    scenario = given.get("scenario", suited["scenario"])
    if scenario in ("split", "given"):
        by_class = min(max(len(dataset.class_names) // 2, 1), Config.tasks)
        suited["tasks"] = by_class if scenario == "split" else max(len(dataset.task_names), 1)
        suited["lambda_man"] = 2.0
    config = make_config(given, suited)
    return suited | {"epochs": _epochs(config, dataset, config.tasks)}


def for_new_run(given: Settings) -> tuple[Config, Dataset]:
    config = make_config(given)
    dataset = _load(config, None)
    if config.data not in NAMED_DATA or config.scenario == "given":
        config = make_config(given, _suited_to(dataset, given))
    if dataset.task_names and config.scenario != "given":
        dataset.notes.append(f"--scenario {config.scenario} does not use the data's own tasks.")
    return config, dataset


def for_later_stage(given: Settings, earlier: Checkpoint) -> tuple[Config, Dataset]:
    before = Config(**earlier["config"])
    if not earlier["method"].get("memory", {}).get("stored"):
        raise UserError(
            f"The run stored no samples (--method {before.method}, --buffer {before.buffer}), so "
            "it would forget what it knows. Train it with a memory, such as --method camels."
        )
    if "allowed_outputs" in earlier["model"] or (before.scenario, before.protocol) == (
        "split",
        "domain",
    ):
        raise UserError(f"Only --protocol class can learn more, and the run has {before.protocol}.")
    anew = {"scenario": "given", "protocol": "class", "stream": False, "task_shares": "1"}
    settings = (
        before.settings | anew | {"validation": 0.0, "device": "cpu", "decimal": "auto"} | given
    )
    config = make_config(settings)
    dataset = _load(config, earlier)
    tasks = max(len(dataset.task_names), 1)
    epochs = given.get("epochs") or _epochs(config, dataset, tasks)
    return make_config(settings | {"tasks": tasks, "epochs": epochs}), dataset


def for_resuming(
    given: Settings, checkpoint: Checkpoint, earlier: Checkpoint | None, path: Path
) -> tuple[Config, Dataset]:
    """Flags that are left out keep their stored values. The data may have moved."""
    before = Config(**checkpoint["config"])
    may_move = before.data not in NAMED_DATA and given.get("data") not in NAMED_DATA
    free = FREE_ON_RESUME | ({"data"} if may_move else set())
    check_same_settings(given, checkpoint["config"], path, free)
    config = make_config(before.settings | given)
    return config, _load(config, earlier)
