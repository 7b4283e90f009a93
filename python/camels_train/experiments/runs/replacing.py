"""Replacing a run, or a set of seeds, so that one of the two versions is whole at every moment.

The new one trains in `RunFolder.replacement`, and becomes the run when its manifest is written
there. What follows only tidies up: the old files go, and the new ones move to their usual places.
Until that is done, `RunFolder.current` finds them.
"""

import contextlib
import shutil
from collections.abc import Iterator

from camels_train.errors import UserError
from camels_train.experiments.runs.folder import MOVING_IN, RunFolder
from camels_train.store import outputs


@contextlib.contextmanager
def _changing(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = error.filename or folder.path
        raise UserError(f"Could not change {place} ({error.strerror}).") from error


def start_afresh(folder: RunFolder) -> None:
    with _changing(folder):
        for file in folder.own_files():
            file.unlink()
        folder.path.mkdir(parents=True, exist_ok=True)


def discard(replacement: RunFolder) -> None:
    """Its manifests go first, so that a crash cannot leave a part that passes for the whole."""
    if replacement.path.exists():
        with _changing(replacement):
            for run in (replacement, *replacement.seeds().values()):
                run.results_file.unlink(missing_ok=True)
            shutil.rmtree(replacement.path)


def _remove_if_empty(stage: RunFolder) -> None:
    for emptied in (stage.tensorboard_folder, stage.path / outputs.REPORT, stage.path):
        with contextlib.suppress(OSError):  # the user's own files stay
            emptied.rmdir()


def _remove_stages(folder: RunFolder) -> None:
    stages = folder.later_stages()
    # They go from the last to the first, so a kill may have left the next one's folder empty.
    _remove_if_empty(folder.stage(max(stages, default=1) + 1))
    for stage in reversed(stages.values()):
        stage.refuse_others_files()
        discard(stage.committed() or stage.replacement)
        for file in stage.own_files():
            file.unlink()
        _remove_if_empty(stage)


def _move_run(folder: RunFolder) -> None:
    """The checkpoint takes the old one's place first, so the folder always has one of the models.

    The manifest moves last, so that the next command takes up a move that was stopped.
    """
    new = RunFolder(folder.current().path)
    if new.path == folder.path:
        return
    if (own := folder.committed() or folder.replacement).path != new.path:
        discard(own)  # this is a seed, and its whole set has been replaced
    if new.checkpoint_file.exists():  # then nothing has moved yet
        for file in folder.own_files():
            if file != folder.checkpoint_file:
                file.unlink()
    for file in reversed(new.own_files()):
        if file == new.results_file:
            _remove_stages(folder)
        target = folder.path / file.relative_to(new.path)
        target.parent.mkdir(exist_ok=True)
        shutil.move(file, target)
    shutil.rmtree(new.path)


def move_in(folder: RunFolder) -> None:
    """Puts a committed replacement in its place, if there is one. The folder must be claimed."""
    if (new := folder.committed()) and new.path == folder.replacement.path:
        # Users may delete a replacement by its name, so the old run is whole while it has that.
        with _changing(folder):
            new.path.rename(folder.path / MOVING_IN)
    source = folder.committed() or folder.current()
    try:
        with _changing(folder):
            _move_run(folder)
            if seeds := folder.committed():
                for seed in map(folder.seed, seeds.seeds()):
                    with seed.claimed():
                        _move_run(seed)
                discard(seeds)
    except UserError as error:
        raise UserError(
            f"{error} The new run is finished, and is being moved from {source.path}. Do not "
            "delete that: --resume completes the move."
        ) from error
