"""One run from start to finish: data, training, checkpoints and results."""

import contextlib
import dataclasses
import importlib.metadata
from collections.abc import Callable
from statistics import fmean
from typing import Any, Literal

import torch

from camels_train import evaluation, metrics, settling, stream
from camels_train.config import Config
from camels_train.data import Dataset
from camels_train.devices import describe_backend, deterministic_cudnn, resolve_device
from camels_train.errors import AlreadyLearned, UserError
from camels_train.live_log import LiveLog, tensorboard_writer
from camels_train.scenarios import build_scenario
from camels_train.settling import Checkpoint, Settings
from camels_train.storage import RunFolder
from camels_train.team import ALONE, Team
from camels_train.training import Trainer

Existing = Literal["refuse", "resume", "overwrite"]


@dataclasses.dataclass(frozen=True)
class Request:
    settings: Settings  # those that the user gave
    folder: RunFolder
    existing: Existing = "resume"  # what to do with a run that the folder holds
    earlier: Checkpoint | None = None  # the finished stage that this one continues
    tensorboard: bool = False
    team: Team = ALONE
    # Takes the task, the number of tasks, the share of the task that is done, and the loss.
    on_progress: Callable[[int, int, float, float], None] = lambda *_: None
    on_note: Callable[[str], None] = lambda _: None


def run(request: Request) -> dict[str, Any]:
    """Trains into the request's folder, and returns the results. Only rank 0 touches the folder."""
    # Adam's moments for idle weights decay into subnormal numbers, which are slow to compute with.
    torch.set_flush_denormal(True)
    team, folder = request.team, request.folder
    if request.tensorboard:
        tensorboard_writer()
    with contextlib.ExitStack() as stack:
        stack.enter_context(deterministic_cudnn())
        team.on_leader(lambda: stack.enter_context(folder.claimed()))
        checkpoint = team.on_leader(lambda: _checkpoint_to_resume(request))
        config, dataset = team.leader_first(lambda: _settle(request, checkpoint))
        fingerprint = dataset.fingerprint()
        if checkpoint is not None and fingerprint != checkpoint["fingerprint"]:
            raise UserError(
                f"The data in {config.data} is not what {folder.path} was trained on "
                f"({checkpoint['config']['data']}, as it was then). Restore it, or start a new run."
            )
        if request.earlier is not None and fingerprint == request.earlier["fingerprint"]:
            raise AlreadyLearned(f"The data in {config.data} is what the run learned last.")
        if fingerprint != team.on_leader(lambda: fingerprint):
            raise UserError(f"{config.data} holds other data on rank {team.rank} than on rank 0.")
        device = resolve_device(config, team)
        backend = describe_backend(config, device)
        trainer = Trainer(config, dataset, build_scenario(config, dataset), device, team)
        if checkpoint is not None:
            trainer.load_state_dict(checkpoint)
        else:
            if request.earlier is not None:
                trainer.inherit(request.earlier)
            team.on_leader(folder.clear)
        for note in dataset.notes:
            request.on_note(note)

        description = {
            "config": dataclasses.asdict(config),
            "inputs": dataclasses.asdict(dataset.inputs),
            "output_names": trainer.scenario.output_names,
            "fingerprint": fingerprint,
        }
        if checkpoint is None:  # so that even the first epoch can be resumed with no flags
            team.on_leader(lambda: folder.write_checkpoint(description | trainer.state_dict()))
        _train(request, trainer, description, stack)
        return team.on_leader(lambda: _finish(folder, trainer, backend))


def _checkpoint_to_resume(request: Request) -> Checkpoint | None:
    folder = request.folder
    if request.existing == "refuse" and folder.holds_a_run():
        raise UserError(
            f"{folder.path} already holds a run. Continue it with --resume, or replace it with "
            "--overwrite" + ("." if request.earlier else ", or choose another --out.")
        )
    if request.existing != "resume":
        return None
    if not folder.holds_a_run():
        if not request.settings:
            raise UserError(f"{folder.path} holds nothing to resume. Give the run's flags again.")
        request.on_note(f"{folder.path} holds nothing to resume, so the run starts afresh.")
        return None
    return folder.read_checkpoint()


def _settle(request: Request, checkpoint: Checkpoint | None) -> tuple[Config, Dataset]:
    given, earlier = request.settings, request.earlier
    if checkpoint is not None:
        return settling.for_resuming(given, checkpoint, earlier, request.folder.path)
    return settling.for_later_stage(given, earlier) if earlier else settling.for_new_run(given)


def _train(
    request: Request, trainer: Trainer, description: dict[str, Any], stack: contextlib.ExitStack
) -> None:
    history, tasks = trainer.history, len(trainer.scenario.tasks)
    if not request.team.is_leader:
        trainer.run(lambda *_: None, lambda: request.team.on_leader(lambda: None))
        return
    log = LiveLog(request.folder, history.steps_done, request.tensorboard)
    stack.callback(log.close)

    def on_progress(task: int, done: float, losses: dict[str, float]) -> None:
        log.write(history.steps_done, task, "losses", losses)
        request.on_progress(task, tasks, done, losses["loss"])

    def save() -> None:
        if history.task_ends[-1:] == [history.steps_done]:
            seen = history.accuracy_matrix[-1][: len(history.task_ends)]
            scores = {f"task {task + 1}": score for task, score in enumerate(seen)}
            log.write(history.steps_done, len(seen) - 1, "accuracy", scores | {"mean": fmean(seen)})
        request.folder.write_checkpoint(description | trainer.state_dict())

    trainer.run(on_progress, lambda: request.team.on_leader(save))


def _finish(folder: RunFolder, trainer: Trainer, backend: dict[str, str]) -> dict[str, Any]:
    history, scenario = trainer.history, trainer.scenario
    results = {
        "config": dataclasses.asdict(trainer.config),
        **backend,
        "versions": {name: importlib.metadata.version(name) for name in ("camels-ext", "torch")},
        "threads": torch.get_num_threads(),
        "processes": trainer.team.size,
        "seconds": history.seconds,
        "earlier_tasks": history.earlier_tasks,
        "task_names": [task.name for task in scenario.tasks],
        "output_names": scenario.output_names,
        "accuracy_matrix": history.accuracy_matrix,
        **metrics.summarise(history.accuracy_matrix),
        "diagnostics": history.diagnostics,
        "losses": history.losses,
    }
    if trainer.config.stream:
        true = history.task_ends[:-1]
        results["boundaries"] = stream.score_boundaries(true, history.detected_shifts)
    folder.write_embeddings(
        {
            "expert": history.expert_embeddings,
            "final": [evaluation.embed_probe(trainer.model, task.test) for task in scenario.tasks],
            "labels": [evaluation.probe(task.test).y for task in scenario.tasks],
        }
    )
    folder.write_results(results)
    return results
