"""One run or stage from start to finish. Of several processes, rank 0 alone has the folder."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from camels_train import isolation
from camels_train.config.settings import shown
from camels_train.devices import describe_backend, resolve_device
from camels_train.distributed import Ranks, current_ranks
from camels_train.errors import AlreadyLearned, Diverged, UserError
from camels_train.experiments.engine.assembly import assemble
from camels_train.experiments.engine.trainer import Trainer
from camels_train.experiments.models.backbones import structure_digest
from camels_train.experiments.runs import replacing, stages
from camels_train.experiments.runs.checkpoints import Checkpoint
from camels_train.experiments.runs.folder import RunFolder
from camels_train.experiments.runs.live_log import tensorboard_writer
from camels_train.experiments.runs.planning import Plan, make_plan
from camels_train.experiments.runs.prediction import TrainedPredictor
from camels_train.experiments.runs.request import Request
from camels_train.experiments.runs.results import collect
from camels_train.experiments.runs.stages import Stored
from camels_train.experiments.runs.workspace import Workspace
from camels_train.experiments.stored import to_stored
from camels_train.progress import Progress
from camels_train.results import Results
from camels_train.store import files


def train(request: Request) -> Results:
    with isolation.isolated(), contextlib.ExitStack() as stack:
        return _run(request, request.folder, None, stack)


def learn(run: RunFolder, request: Request) -> Results:
    """Adds a stage to a finished run."""
    with isolation.isolated(), contextlib.ExitStack() as stack:
        stage, earlier = current_ranks().on_leader(lambda: _next_stage(run, request, stack))
        return _run(request, stage, earlier, stack)


def _next_stage(
    run: RunFolder, request: Request, stack: contextlib.ExitStack
) -> tuple[RunFolder, Stored]:
    run.refuse_seeds()
    if not stages.read_chain(run).finished:
        raise UserError(
            f"{run.path} holds no finished run. Start one with `camels fit`, or finish one of "
            "`camels train` with --resume."
        )
    if run.current().read_results()["earlier_tasks"]:
        raise UserError(f"{run.path} is a stage of a run. Give the run's own folder.")
    stack.enter_context(run.claimed())
    replacing.move_in(run)
    for later in run.later_stages().values():
        replacing.move_in(later)
    finished, stage = stages.read_chain(run)
    if run.replacement.holds_a_run():
        warnings.warn(
            f"{run.replacement.path} is an unfinished --overwrite. The run before it learns on, "
            "and `camels train --resume` would replace that run and its stages.",
            stacklevel=1,
        )
    if "data" not in request.settings and request.objects.data is None:
        if not stage.holds_a_run():
            raise UserError(
                f"{run.path} has no unfinished stage. Give the new task's data with --data."
            )
        if not request.resume:
            raise UserError(
                f"{stage.path} is unfinished. Give --resume, or --data and --overwrite."
            )
    if request.overwrite and not stage.is_occupied():
        warnings.warn("--overwrite is not used, as no stage is unfinished.", stacklevel=1)
    return stage, Stored(finished[-1], stages.read_model(finished[-1]))


def _run(
    request: Request, folder: RunFolder | None, earlier: Stored | None, stack: contextlib.ExitStack
) -> Results:
    """``earlier`` is the stage before, if there is one. Its run has been claimed."""
    ranks, workspace = current_ranks(), None
    if folder is not None and ranks.is_leader:
        workspace = Workspace(folder, request, stack, is_claimed=earlier is not None)

    def in_the_folder(action: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of the workspace. Every rank waits for it, and gets its result."""
        return ranks.on_leader(lambda: action(workspace, *arguments) if workspace else None)

    if request.tensorboard:
        tensorboard_writer()  # fails now if it is not installed
    resumed: Stored | None = in_the_folder(Workspace.open, earlier)
    plan = ranks.leader_first(
        lambda: make_plan(request.settings, request.objects, earlier, resumed)
    )
    _check_data(plan, earlier, resumed, ranks)
    device = resolve_device(plan.config.training.device, ranks)
    backend = describe_backend(plan.config.settings["backend"], device)
    stack.enter_context(isolation.using(device))
    trainer = assemble(plan.config, plan.dataset, device, request.objects.model, ranks)
    if resumed:
        with files.loading_state(resumed.folder.checkpoint_file):
            trainer.load_state_dict(resumed.checkpoint)
    elif earlier:
        with files.loading_state(earlier.folder.checkpoint_file):
            trainer.inherit(earlier.checkpoint)
    description = _describe(plan, trainer, earlier, is_own_model=request.objects.model is not None)
    ranks.on_leader(lambda: _announce(plan, request))

    def on_progress(task: int, done: float, losses: dict[str, float]) -> None:
        if workspace:
            workspace.log.write(trainer.history.steps_done, task, "losses", losses)
        if ranks.is_leader:
            request.on_progress(Progress(task, len(trainer.scenario.tasks), done, losses["loss"]))

    in_the_folder(Workspace.begin, trainer, description)
    try:
        trainer.run(on_progress, lambda: in_the_folder(Workspace.end_epoch, trainer, description))
    except Diverged:
        if workspace:
            workspace.give_up()
        raise
    record = ranks.on_leader(
        lambda: collect(trainer, description, backend, plan.dataset.in_time_order)
    )
    record = in_the_folder(Workspace.commit, trainer, description, record) or record
    model = TrainedPredictor(
        trainer.predictor.eval(),
        trainer.scenario.output_names,
        trainer.prototypes_from,
        plan.config.data,
    )
    return Results(record, model, folder.path if folder else None)


def _check_data(plan: Plan, earlier: Stored | None, resumed: Stored | None, ranks: Ranks) -> None:
    data = shown(plan.config.data.data)
    if resumed and plan.fingerprint != resumed.checkpoint["fingerprint"]:
        raise UserError(
            f"The data in {data} is not what {resumed.folder.path} was trained on "
            f"({shown(resumed.checkpoint['config']['data'])}, as it was then). Restore it, or "
            "start a new run."
        )
    if earlier and plan.fingerprint == earlier.checkpoint["fingerprint"]:
        raise AlreadyLearned(f"The data in {data} is what the run learned last.")
    if plan.fingerprint != ranks.on_leader(lambda: plan.fingerprint):
        raise UserError(f"{data} holds other data on rank {ranks.rank} than on rank 0.")


def _describe(
    plan: Plan, trainer: Trainer, earlier: Stored | None, is_own_model: bool
) -> Checkpoint:
    """The part of a checkpoint that training does not change."""
    return {
        "config": to_stored(plan.config.settings),
        "parent": stages.identity(earlier.checkpoint["history"]) if earlier else None,
        "inputs": dataclasses.asdict(plan.dataset.inputs),
        "output_names": trainer.scenario.output_names,
        "fingerprint": plan.fingerprint,
        "digests": {
            "data": stages.data_digest(plan.fingerprint, earlier),
            "model": structure_digest(trainer.model.encoder) if is_own_model else None,
        },
    }


def _announce(plan: Plan, request: Request) -> None:
    for note in plan.dataset.notes:
        request.on_note(note)
    if request.names_unused:
        for sentence in plan.unused:
            warnings.warn(sentence, stacklevel=1)
