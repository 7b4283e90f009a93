"""Replacing a run, or a set of seeds, so that one of the two versions is whole at every moment.

The new one trains in `RunFolder.replacement`. Renaming that to `RunFolder.successor` is the moment
at which it becomes the run. Only then is the old one removed, and the new one's files copied in.
"""

import contextlib
import shutil
from collections.abc import Iterator

from camels_train.errors import UserError
from camels_train.experiments.runs.folder import RunFolder
from camels_train.store import files


@contextlib.contextmanager
def _changing(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = error.filename or folder.path
        raise UserError(f"Could not change {place} ({error.strerror}).") from error


def _remove(folder: RunFolder) -> None:
    """It is renamed first, so that a crash cannot leave a part of it that passes for the whole."""
    discarded = folder.path.with_suffix(".discarded")
    shutil.rmtree(discarded, ignore_errors=True)
    if folder.path.exists():
        shutil.rmtree(folder.path.rename(discarded))


def _clear(folder: RunFolder) -> None:
    for stage in reversed(folder.later_stages().values()):
        stage.refuse_others_files()
        _clear_with_replacements(stage)
        for emptied in (stage.tensorboard_folder, stage.path):
            with contextlib.suppress(OSError):
                emptied.rmdir()
    for file in folder.own_files():
        file.unlink()


def _clear_with_replacements(folder: RunFolder) -> None:
    _remove(folder.replacement)
    _remove(folder.successor)
    _clear(folder)


def _copy(source: RunFolder, folder: RunFolder) -> None:
    for file in reversed(source.own_files()):
        target = folder.path / file.relative_to(source.path)
        target.parent.mkdir(exist_ok=True)
        with file.open("rb") as original, files.replacing(target) as copy:
            shutil.copyfileobj(original, copy)


def start_afresh(folder: RunFolder) -> None:
    with _changing(folder):
        _clear(folder)
        folder.path.mkdir(parents=True, exist_ok=True)


def discard(folder: RunFolder) -> None:
    """Drops an unfinished replacement."""
    with _changing(folder):
        _remove(folder.replacement)


def commit(folder: RunFolder) -> None:
    """Puts the replacement, which has finished, in the old run's place."""
    with _changing(folder):
        folder.replacement.path.rename(folder.successor.path)
    complete(folder)


def complete(folder: RunFolder) -> None:
    """Does what is left of a `commit`, wherever that stopped."""
    successor = folder.successor
    if not successor.path.exists():
        return
    try:
        with _changing(folder):
            _clear(folder)
            _copy(successor, folder)
            for number, seed in successor.seeds().items():
                with folder.seed(number).claimed():
                    _clear_with_replacements(folder.seed(number))
                    _copy(seed, folder.seed(number))
            _remove(successor)
    except UserError as error:
        raise UserError(
            f"{error} The new run is finished, and whole in {successor.path}. Do not delete that: "
            "--resume moves it in."
        ) from error
