"""Deciding where in a folder a command trains, so that nothing there is lost."""

import contextlib

from camels_train.errors import UserError
from camels_train.experiments.runs import replacing, stages
from camels_train.experiments.runs.checkpoints import Checkpoint
from camels_train.experiments.runs.folder import RunFolder
from camels_train.experiments.runs.request import Request
from camels_train.store.fit_folder import FitFolder


def _refuse_other_kinds(folder: RunFolder, request: Request) -> None:
    """A run of its own must not take the place of a stage, or of a set of seeds."""
    FitFolder(folder.path).refuse_training()
    if folder.is_a_later_stage():
        raise UserError(f"{folder.path} is a stage of a run. Use `camels learn` on that run.")
    is_being_replaced = folder.replacement.seeds() or folder.successor.seeds()
    if folder.holds_seeds() and (request.existing != "refuse" or is_being_replaced):
        raise UserError(f"{folder.path} holds several seeds. Give --seeds again.")


class Workspace:
    """A new folder is not made before `begin`, so that wrong flags or data leave nothing behind.

    Attributes:
        folder: Where the run will be once it is finished.
        target: Where it trains: that folder, or its replacement.
        checkpoint: What it resumes from, if anything.
    """

    def __init__(
        self,
        folder: RunFolder,
        request: Request,
        locks: contextlib.ExitStack,
        parent: RunFolder | None = None,
    ) -> None:
        """With ``parent``, the folder is the next stage of a run that is claimed already."""
        self.folder, self.target = folder, folder
        self.checkpoint: Checkpoint | None = None
        self._locks = locks
        self._is_claimed = parent is not None
        folder.refuse_others_files()
        if parent is None:
            _refuse_other_kinds(folder, request)
        if not folder.is_occupied():
            if request.existing == "resume":
                self._resume_nothing(request)
            return
        if request.existing == "refuse":
            raise UserError(
                f"{folder.path} already holds a run. Continue it with --resume, or replace it with "
                "--overwrite" + ("." if parent else ", or choose another --out.")
            )
        self._claim()
        replacing.complete(folder)
        if request.existing == "overwrite":
            for stage in folder.later_stages().values():
                stage.refuse_others_files()
            self.target = folder.replacement
            return
        if folder.replacement.holds_a_run():
            self.target = folder.replacement
            request.on_note(
                "Resuming what --overwrite began. To keep the run before instead, stop, and "
                f"delete {self.target.path}."
            )
        elif not folder.is_finished():
            stages.read_chain(folder)
        self.checkpoint = stages.read_model(self.target)
        if parent is not None:
            stages.check_parent(self.target, self.checkpoint, parent)

    def _resume_nothing(self, request: Request) -> None:
        nothing = f"{self.folder.path} holds nothing to resume"
        if request.is_blank():
            raise UserError(f"{nothing}. Give the run's flags again.")
        request.on_note(f"{nothing}, so the run starts afresh.")

    def _claim(self) -> None:
        if not self._is_claimed:
            self._locks.enter_context(self.folder.claimed())
            self._is_claimed = True

    def begin(self) -> None:
        if not self._is_claimed:
            self._claim()
            if self.folder.is_occupied():
                raise UserError(f"Another process has just put a run in {self.folder.path}.")
        if self.checkpoint is None:
            replacing.start_afresh(self.target)

    def give_up(self) -> None:
        """A replacement that cannot be finished would only stand in the old run's way."""
        if self.target is not self.folder:
            replacing.discard(self.folder)

    def finish(self) -> None:
        if self.target is not self.folder:
            replacing.commit(self.folder)
