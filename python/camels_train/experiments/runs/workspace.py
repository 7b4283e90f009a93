"""Where in a folder a run trains, so that nothing there is lost, and what it writes on the way."""

import contextlib
from typing import Any

from camels_train.errors import UserError
from camels_train.experiments.engine.trainer import Trainer
from camels_train.experiments.runs import replacing, stages
from camels_train.experiments.runs.checkpoints import Checkpoint
from camels_train.experiments.runs.folder import RunFolder
from camels_train.experiments.runs.live_log import LiveLog
from camels_train.experiments.runs.request import Request
from camels_train.experiments.runs.results import probe_embeddings
from camels_train.experiments.runs.stages import Stored
from camels_train.store import outputs
from camels_train.store.fit_folder import FitFolder


def _refuse_other_kinds(folder: RunFolder, request: Request) -> None:
    """A run of its own must not take the place of a stage, or of a set of seeds."""
    FitFolder(folder.path).refuse_training()
    if folder.is_a_later_stage():
        raise UserError(f"{folder.path} is a stage of a run. Use `camels learn` on that run.")
    is_being_replaced = folder.replacement.seeds() or folder.committed()
    if folder.holds_seeds() and (request.resume or request.overwrite or is_being_replaced):
        raise UserError(f"{folder.path} holds several seeds. Give --seeds again.")


class Workspace:
    """A new folder is not made before `begin`, so that wrong flags or data leave nothing behind."""

    log: LiveLog  # from `begin` on

    def __init__(
        self, folder: RunFolder, request: Request, stack: contextlib.ExitStack, is_claimed: bool
    ) -> None:
        self._folder = folder  # where the run will be once it is finished
        self._target = folder  # where it trains: that folder, or its replacement
        self._request = request
        self._stack = stack
        self._is_claimed = is_claimed
        self._is_resumed = False
        self._run = folder  # whose stage this is
        # An export that is in a folder before any run is there may be all that is left of a model.
        self._keeps_export = not folder.is_occupied() and (folder.path / outputs.EXPORT).exists()

    def open(self, earlier: Stored | None) -> Stored | None:
        """Gives what the run resumes from, if anything. ``earlier`` is the stage before it."""
        folder, request = self._folder, self._request
        folder.refuse_others_files()
        if earlier is None:
            _refuse_other_kinds(folder, request)
        else:
            self._run = RunFolder(folder.path.parent)
        if not folder.is_occupied():
            if request.resume:
                request.refuse_bare_resume(folder)
                request.on_note(f"{folder.path} holds nothing to resume, so the run starts afresh.")
            return None
        if not request.resume and not request.overwrite:
            raise UserError(
                f"{folder.path} already holds a run. Continue it with --resume, or replace it with "
                "--overwrite" + ("." if earlier else ", or choose another --out.")
            )
        self._claim()
        replacing.move_in(folder)
        if request.overwrite:
            for stage in folder.later_stages().values():
                stage.refuse_others_files()
            self._target = folder.replacement
            return None
        if folder.replacement.holds_a_run():
            self._target = folder.replacement
            request.on_note(
                "Resuming what --overwrite began. To keep the run before instead, stop, and "
                f"delete {self._target.path}."
            )
        elif not folder.is_finished():
            stages.read_chain(folder)  # which refuses stages that were left behind
        checkpoint = stages.read_model(self._target)
        if earlier is not None:
            stages.check_parent(self._target, checkpoint, earlier.folder)
        self._is_resumed = True
        return Stored(self._target, checkpoint)

    def _claim(self) -> None:
        if not self._is_claimed:
            self._stack.enter_context(self._folder.claimed())
            self._is_claimed = True

    def begin(self, trainer: Trainer, description: Checkpoint) -> None:
        if not self._is_claimed:
            self._claim()
            if self._folder.is_occupied():
                raise UserError(f"Another process has just put a run in {self._folder.path}.")
        if not self._is_resumed:
            replacing.start_afresh(self._target)
            # With this, even the first epoch resumes with no flags.
            self._target.write_checkpoint(description | trainer.state_dict())
        self.log = LiveLog(self._target, trainer.history.steps_done, self._request.tensorboard)
        self._stack.callback(self.log.close)

    def end_epoch(self, trainer: Trainer, description: Checkpoint) -> None:
        history = trainer.history
        if history.task_ends[-1:] == [history.steps_done]:
            seen = history.scores[-1][: len(history.task_ends)]
            self.log.write_scores(history.steps_done, trainer.measure.name, seen)
        self._target.write_checkpoint(description | trainer.state_dict())

    def give_up(self) -> None:
        """A replacement that cannot be finished would only stand in the old run's way."""
        self.log.close()
        if self._target is not self._folder:
            replacing.discard(self._target)

    def commit(
        self, trainer: Trainer, description: Checkpoint, results: dict[str, Any]
    ) -> dict[str, Any]:
        """Gives the results that the folder then holds."""
        self.log.close()
        if not self._target.is_finished():
            self._target.finish_checkpoint(description | trainer.state_dict())
        self._target.write_embeddings(probe_embeddings(trainer))
        if self._target.is_finished():  # it was resumed with nothing to do, and stays as it was
            return self._target.read_results()
        is_later, is_replacing = self._run is not self._folder, self._target is not self._folder
        for stage in stages.read_chain(self._run).finished if is_later else ():
            stage.shorten_paths()
        own = [] if self._keeps_export else self._folder.with_stages()
        with (
            outputs.outdated(own, is_replaced=is_replacing) as of_this_stage,
            outputs.outdated([self._run.path] if is_later else [], is_replaced=False) as of_the_run,
        ):
            self._target.write_results(results, of_this_stage + of_the_run)
            replacing.move_in(self._folder)
        return results
