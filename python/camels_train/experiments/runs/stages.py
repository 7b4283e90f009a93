"""The chain of a run's stages, in which each must have been learned from the one before."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from camels_train.config.settings import FLAGS
from camels_train.errors import UserError
from camels_train.experiments.migration import UNRECORDED
from camels_train.experiments.runs.checkpoints import Checkpoint
from camels_train.experiments.runs.folder import RunFolder
from camels_train.experiments.stored import from_stored
from camels_train.metrics import measure_of

# No stage can change these, or the method's own options. Runs that differ in them may still take
# the same course in one task.
_INHERITED = ("method", "seed", "model", "width", "hidden_dim", "latent_dim", "buffer")


class Stored(NamedTuple):
    folder: RunFolder
    checkpoint: Checkpoint


class Chain(NamedTuple):
    finished: list[RunFolder]  # to read from, the first stage included
    following: RunFolder  # where the next stage goes. It may hold an unfinished one.


def identity(record: Mapping[str, Any]) -> str:
    """A digest of the course that training took. Results and a last checkpoint's history agree."""
    course = json.dumps([record["losses"], record[measure_of(record).matrix]], sort_keys=True)
    return hashlib.sha256(course.encode()).hexdigest()


def data_digest(fingerprint: str, earlier: Stored | None) -> str:
    """Of a stage's data, and of all that came before it."""
    if earlier is None:
        return fingerprint
    before = earlier.checkpoint["digests"]["data"]
    return hashlib.sha256(f"{before}{fingerprint}".encode()).hexdigest()


def _tasks_learned(results: Mapping[str, Any]) -> int:
    banks = len(results.get("boundaries", {}).get("detected", ())) + 1
    return int(results["earlier_tasks"]) + max(len(results["task_names"]), banks)


def _inherited(record: Mapping[str, Any]) -> dict[str, Any]:
    settings = from_stored(record["config"])
    return {name: settings[name] for name in settings if name in _INHERITED or name not in FLAGS}


def check_parent(stage: RunFolder, record: Mapping[str, Any], parent: RunFolder) -> None:
    """``record`` is the stage's results or its checkpoint."""
    before = parent.read_results()
    classes = before["output_names"]
    follows = record["output_names"][: len(classes)] == classes
    follows &= _inherited(record) == _inherited(before)
    if record["parent"] == before["parent"] == UNRECORDED:
        follows &= record.get("history", record)["earlier_tasks"] == _tasks_learned(before)
    else:
        follows &= record["parent"] == identity(before)
    if not follows:
        raise UserError(
            f"{stage.path} was not learned from what is in {parent.path} now. Remove it and any "
            "later stage, or restore the stage that it followed."
        )


def read_chain(run: RunFolder, *, until: str | None = None) -> Chain:
    """Refuses a run with a stage that is missing or that belongs to another run.

    ``until`` names the folder of the last stage to read.
    """
    first = run.current()
    finished = [first] if first.is_finished() else []
    for number, stage in first.later_stages().items():
        if number != len(finished) + 1:
            gone = run.stage(len(finished) + 1)
            raise UserError(
                f"{stage.path} follows a stage that is gone or unfinished ({gone.path}). "
                "Remove it, or restore that."
            )
        if (current := stage.current()).is_finished():
            check_parent(stage, current.read_results(), finished[-1])
            finished.append(current)
        if stage.path.name == until:
            break
    return Chain(finished, run.stage(len(finished) + 1))


def warn_if_stray(folder: RunFolder) -> None:
    """A stage that is named directly still opens, but must not pass for part of a run it is in."""
    stage = folder.current()
    if not folder.has_a_stages_name() or not stage.holds_a_run():
        return
    record = stage.read_results() if stage.is_finished() else stage.read_checkpoint()
    if not record.get("history", record)["earlier_tasks"] and not folder.is_a_later_stage():
        return  # a first stage, in a folder that the user happened to name so
    path = folder.path.resolve()
    try:
        finished, _ = read_chain(RunFolder(path.parent), until=path.name)
        if not stage.is_finished():
            check_parent(folder, record, finished[-1])
    except UserError as error:
        warnings.warn(f"{folder.path} is read as a run of its own. {error}", stacklevel=1)


def read_model(stage: RunFolder) -> Checkpoint:
    """A finished stage's checkpoint must be the one that its results describe."""
    checkpoint = stage.read_checkpoint()
    if stage.is_finished() and identity(checkpoint["history"]) != identity(stage.read_results()):
        raise UserError(
            f"{stage.checkpoint_file} does not belong to {stage.results_file}: one of them is "
            "damaged, or from another run."
        )
    return checkpoint
