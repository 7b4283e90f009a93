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
from camels_train.experiments.runs.live_log import LiveLog, tensorboard_writer
from camels_train.experiments.runs.planning import Plan, make_plan
from camels_train.experiments.runs.prediction import TrainedPredictor
from camels_train.experiments.runs.request import Progress, Request
from camels_train.experiments.runs.results import collect, probe_embeddings
from camels_train.experiments.runs.workspace import Workspace
from camels_train.experiments.stored import to_stored
from camels_train.results import Results
from camels_train.store import files

Stored = tuple[RunFolder, Checkpoint]


def train(request: Request) -> Results:
    with isolation.isolated(), contextlib.ExitStack() as stack:
        return _Session(request, current_ranks(), stack).run(request.folder, None)


def learn(run: RunFolder, request: Request) -> Results:
    """Adds a stage to a finished run."""
    with isolation.isolated(), contextlib.ExitStack() as stack:
        ranks = current_ranks()
        stage, earlier = ranks.on_leader(lambda: _next_stage(run, request, stack))
        return _Session(request, ranks, stack).run(stage, earlier)


def _next_stage(
    run: RunFolder, request: Request, stack: contextlib.ExitStack
) -> tuple[RunFolder, Stored]:
    run.refuse_seeds()
    if not stages.read_chain(run).finished:
        raise UserError(
            f"{run.path} holds no finished run. Finish it with `camels train --resume`."
        )
    if run.current().read_results()["earlier_tasks"]:
        raise UserError(f"{run.path} is a stage of a run. Give the run's own folder.")
    stack.enter_context(run.claimed())
    replacing.complete(run)
    for later in run.later_stages().values():
        replacing.complete(later)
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
        if request.existing != "resume":
            raise UserError(
                f"{stage.path} is unfinished. Give --resume, or --data and --overwrite."
            )
    if request.existing == "overwrite" and not stage.is_occupied():
        warnings.warn("--overwrite is not used, as no stage is unfinished.", stacklevel=1)
    return stage, (finished[-1], stages.read_model(finished[-1]))


class _Session:
    def __init__(self, request: Request, ranks: Ranks, stack: contextlib.ExitStack) -> None:
        self._request = request
        self._ranks = ranks
        self._stack = stack
        self._workspace: Workspace | None = None  # on rank 0, where there is a folder
        self._log: LiveLog | None = None

    def run(self, folder: RunFolder | None, earlier: Stored | None) -> Results:
        request, ranks = self._request, self._ranks
        if request.tensorboard:
            tensorboard_writer()
        resumed = ranks.on_leader(lambda: self._open(folder, earlier))
        plan = ranks.leader_first(
            lambda: make_plan(
                request.settings,
                request.objects,
                earlier[1] if earlier else None,
                (resumed[0].path, resumed[1]) if resumed else None,
            )
        )
        self._check_data(plan, earlier, resumed)
        device = resolve_device(plan.config.training.device, ranks)
        backend = describe_backend(plan.config.settings["backend"], device)
        self._stack.enter_context(isolation.using(device))
        trainer = assemble(
            plan.config, plan.dataset, plan.method, device, request.objects.model, ranks
        )
        if stored := resumed or earlier:
            with files.loading_state(stored[0].checkpoint_file):
                (trainer.load_state_dict if resumed else trainer.inherit)(stored[1])
        is_own_model = request.objects.model is not None
        description = {
            "config": to_stored(plan.config.settings),
            "parent": stages.identity(earlier[1]["history"]) if earlier else None,
            "inputs": dataclasses.asdict(plan.dataset.inputs),
            "output_names": trainer.scenario.output_names,
            "fingerprint": plan.fingerprint,
            "digests": {
                "data": stages.data_digest(plan.fingerprint, earlier[1] if earlier else None),
                "model": structure_digest(trainer.model.encoder) if is_own_model else None,
            },
        }
        ranks.on_leader(lambda: self._announce(plan))
        self._train(trainer, description)
        record = ranks.on_leader(
            lambda: self._finish(trainer, description, backend, plan.dataset.in_time_order)
        )
        model = TrainedPredictor(
            trainer.predictor.eval(),
            trainer.scenario.output_names,
            trainer.prototypes_from,
            plan.config.data,
        )
        return Results(record, model, folder.path if folder else None)

    def _open(self, folder: RunFolder | None, earlier: Stored | None) -> Stored | None:
        if folder is None:
            return None
        parent = earlier[0] if earlier else None
        self._workspace = workspace = Workspace(folder, self._request, self._stack, parent)
        return (workspace.target, workspace.checkpoint) if workspace.checkpoint else None

    def _check_data(self, plan: Plan, earlier: Stored | None, resumed: Stored | None) -> None:
        data, rank = shown(plan.config.data.data), self._ranks.rank
        if resumed and plan.fingerprint != resumed[1]["fingerprint"]:
            raise UserError(
                f"The data in {data} is not what {resumed[0].path} was trained on "
                f"({shown(resumed[1]['config']['data'])}, as it was then). Restore it, or start a "
                "new run."
            )
        if earlier and plan.fingerprint == earlier[1]["fingerprint"]:
            raise AlreadyLearned(f"The data in {data} is what the run learned last.")
        if plan.fingerprint != self._ranks.on_leader(lambda: plan.fingerprint):
            raise UserError(f"{data} holds other data on rank {rank} than on rank 0.")

    def _announce(self, plan: Plan) -> None:
        for note in plan.dataset.notes:
            self._request.on_note(note)
        for sentence in plan.unused if self._request.names_unused else ():
            warnings.warn(sentence, stacklevel=1)

    def _in_the_folder(self, action: Callable[[Workspace], None]) -> None:
        self._ranks.on_leader(lambda: action(self._workspace) if self._workspace else None)

    def _train(self, trainer: Trainer, description: dict[str, Any]) -> None:
        history, tasks = trainer.history, len(trainer.scenario.tasks)

        def begin(workspace: Workspace) -> None:
            workspace.begin()
            if workspace.checkpoint is None:  # so that even the first epoch resumes with no flags
                workspace.target.write_checkpoint(description | trainer.state_dict())
            self._log = LiveLog(workspace.target, history.steps_done, self._request.tensorboard)
            self._stack.callback(self._log.close)

        def on_progress(task: int, done: float, losses: dict[str, float]) -> None:
            if self._log is not None:
                self._log.write(history.steps_done, task, "losses", losses)
            if self._ranks.is_leader:
                self._request.on_progress(Progress(task, tasks, done, losses["loss"]))

        def save(workspace: Workspace) -> None:
            if self._log is not None and history.task_ends[-1:] == [history.steps_done]:
                seen = history.scores[-1][: len(history.task_ends)]
                self._log.write_scores(history.steps_done, trainer.measure.name, seen)
            workspace.target.write_checkpoint(description | trainer.state_dict())

        self._in_the_folder(begin)
        try:
            trainer.run(on_progress, lambda: self._in_the_folder(save))
        except Diverged:
            if self._workspace is not None:
                self._close_log()
                self._workspace.give_up()
            raise

    def _close_log(self) -> None:
        if self._log is not None:
            self._log.close()

    def _finish(
        self,
        trainer: Trainer,
        description: dict[str, Any],
        backend: dict[str, str],
        in_time_order: bool,
    ) -> dict[str, Any]:
        record = collect(trainer, description, backend, in_time_order)
        if self._workspace is None:
            return record
        target = self._workspace.target
        self._close_log()
        target.write_embeddings(probe_embeddings(trainer))
        if target.is_finished():  # it was resumed with nothing left to do, and stays as it was
            record = target.read_results()
        else:
            target.write_results(record)
        self._workspace.finish()
        return record
