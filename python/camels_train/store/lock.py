"""Keeping other commands out of a run's folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from camels_train.errors import RunInUse, UserError
from camels_train.store.fit_folder import FitFolder


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and clears it of what a killed command left half done.

    The lock's file stays: without it, two could each lock one.
    """
    file = folder / ".camels.lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file.touch()  # with the umask's mode, where some versions of filelock would set their own
        lock = filelock.FileLock(file, blocking=False, mode=file.stat().st_mode & 0o777)
        lock.acquire()
    except filelock.Timeout:
        raise RunInUse(f"Another process is training in {folder}.") from None
    except OSError as error:
        raise UserError(
            f"Could not use {folder} for the run ({error.strerror}). Choose another folder."
        ) from error
    try:
        FitFolder(folder).remove_leftovers()
        yield
    finally:
        lock.release()
