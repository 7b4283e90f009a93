"""Looking at, and interfering with, runs on disk."""

import contextlib
import itertools
import os

import pytest

from camels_train.experiments.engine.trainer import Trainer


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@contextlib.contextmanager
def interrupted_at_step(number):
    step = Trainer.step

    def step_or_stop(trainer, batch):
        if trainer.history.steps_done == number:
            raise KeyboardInterrupt
        return step(trainer, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Trainer, "step", step_or_stop)
        yield


class Crash(BaseException):
    pass


@contextlib.contextmanager
def crashing_at_change(number):
    """From that change to the file system on, none has any effect, as after kill -9."""
    changes = itertools.count()

    def guarded(change):
        def call(*arguments, **keywords):
            if next(changes) >= number:
                raise Crash
            return change(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield
