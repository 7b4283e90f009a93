"""A run's settings and data, from what was asked for and any checkpoint or earlier stage."""

from dataclasses import dataclass
from pathlib import Path

from camels_train import seeding
from camels_train.config.settings import (
    FLAGS,
    FOR_A_LATER_STAGE,
    FOR_ONE_FILE,
    FROM_PYTHON,
    NAMED_DATA,
    Settings,
    flag,
    shown,
)
from camels_train.config.unused import describe_unused, unread
from camels_train.data import Dataset, InMemory, InputFormat, Prior, limits, load_dataset
from camels_train.errors import UserError
from camels_train.experiments import methods, stored
from camels_train.experiments.methods.base import Method
from camels_train.experiments.resolution import Config, DataSize, check_each, epochs_for, resolve
from camels_train.experiments.runs import unused
from camels_train.experiments.runs.request import Objects
from camels_train.experiments.runs.stages import Stored

_ANEW_IN_EACH_STAGE = {
    **{"scenario": "given", "protocol": "class", "stream": False, "task_shares": "1"},
    **{"tasks": 1, "validation": 0.0, "device": "cpu"},
    **{name: FLAGS[name].default for name in ("test_data", *FOR_ONE_FILE)},
}


@dataclass(frozen=True)
class Plan:
    config: Config
    dataset: Dataset
    fingerprint: str
    unused: list[str]  # sentences on the given settings that have no effect


def make_plan(
    given: Settings, objects: Objects, earlier: Stored | None = None, resumed: Stored | None = None
) -> Plan:
    """``earlier`` is the stage before, and ``resumed`` is what this one has done so far."""
    asked = given | objects.names()
    before = resumed or earlier
    inherited = stored.from_stored(before.checkpoint["config"]) if before else {}
    if objects.model is not None and inherited.get("model", "").startswith(FROM_PYTHON):
        asked["model"] = inherited["model"]  # the weights show whether it fits, whatever its name
    if before is not None:  # first, as the options that may be given depend on the method
        parts: Settings = {key: asked[key] for key in ("model", "method") if key in asked}
        stored.check_same(parts, inherited, resumed.folder.path if resumed else "The folder")
    asked.setdefault("method", inherited.get("method", FLAGS["method"].default))
    objects.require(inherited | asked, "method", "data", "model")
    method = objects.method or methods.load(asked["method"])
    # A Dataset's random transforms must not change its fingerprint.
    seeding.seed_globally(0, "data")
    if resumed is not None:
        config = _for_resuming(asked, inherited, method, resumed.folder.path)
        dataset = _load(config, objects, earlier, resumed)
    elif earlier is not None:
        config, dataset = _for_later_stage(asked, inherited, method, objects, earlier)
    else:
        config, dataset = _for_new_run(asked, method, objects)
    reasons = [unread(dataset.settings_read, config.data.data), *unused.reasons(config)]
    sentences = describe_unused(given, reasons)
    if objects.test is not None and config.data.validation:
        sentences.append("test= is not used with validation=, which is scored in its place.")
    return Plan(config, dataset, dataset.fingerprint(), sentences)


def _load(
    config: Config, objects: Objects, earlier: Stored | None = None, resumed: Stored | None = None
) -> Dataset:
    """A run that resumes keeps its preprocessing, as a later stage does."""
    fitted = resumed or earlier
    prior = Prior(
        InputFormat(**fitted.checkpoint["inputs"]) if fitted else None,
        earlier.checkpoint["output_names"] if earlier else [],
        is_resumed=resumed is not None,
    )
    is_own_model = objects.model is not None
    given = None if objects.data is None else InMemory(objects.data, objects.test, is_own_model)
    return load_dataset(config.data, prior, config.scenario.tasks, given)


def _for_new_run(asked: Settings, method: type[Method], objects: Objects) -> tuple[Config, Dataset]:
    config = resolve(asked, method)
    limits.check_flag("--tasks", config.scenario.tasks, limits.TASKS)
    dataset = _load(config, objects)
    if config.data.data not in NAMED_DATA or config.scenario.scenario == "given":
        tasks = config.scenario.tasks if dataset.is_cut else len(dataset.task_names)
        size = DataSize(len(dataset.train), len(dataset.class_names), tasks)
        config = resolve(asked, method, size)
    if dataset.task_names and (scenario := config.scenario.scenario) != "given":
        dataset.notes.append(f"  --scenario {scenario} does not use the data's own tasks.")
    return config, dataset


def _for_later_stage(
    asked: Settings, before: Settings, method: type[Method], objects: Objects, earlier: Stored
) -> tuple[Config, Dataset]:
    for name in asked:
        if name not in (*FOR_A_LATER_STAGE, "model", "method"):
            raise UserError(
                f"A further stage takes {flag(name)} from the run. These may change: "
                f"{', '.join(map(flag, FOR_A_LATER_STAGE))}."
            )
    is_own = before["method"].startswith(FROM_PYTHON)  # which may have other means than samples
    if not is_own and not earlier.checkpoint["method"].get("memory", {}).get("stored"):
        raise UserError(
            f"The run stored no samples (--method {shown(before['method'])}, --buffer "
            f"{before['buffer']}), so it would forget what it knows. Train it with a memory, such "
            "as --method camels."
        )
    shares_a_head = (before["scenario"], before["protocol"]) == ("split", "domain")
    if shares_a_head or "allowed_outputs" in earlier.checkpoint["model"]:
        raise UserError(
            f"Only --protocol class can learn more, and the run has {before['protocol']}."
        )
    config = resolve(before | _ANEW_IN_EACH_STAGE | asked, method)
    dataset = _load(config, objects, earlier)
    settings = config.settings | {"tasks": max(len(dataset.task_names), 1)}
    if "epochs" not in asked:
        settings["epochs"] = epochs_for(len(dataset.train), settings)
    return resolve(settings, method), dataset


def _for_resuming(asked: Settings, before: Settings, method: type[Method], place: Path) -> Config:
    """Settings that are left out keep their stored values. The data may have moved."""
    checked = check_each(asked, method)
    may_move = before["data"] not in NAMED_DATA and checked.get("data") not in NAMED_DATA
    free = stored.CIRCUMSTANCES | ({"data", "test_data"} if may_move else set())
    stored.check_same(checked, before, place, free)
    return resolve(before | checked, method)
