"""Runs of a few steps, on made-up images. They need none of the trainer's extras but NumPy."""

import numpy as np
import pytest
import torch

import camels_train
from camels_train.experiments.engine.trainer import Trainer
from camels_train.experiments.runs.folder import RunFolder
from support.waits import recorded_waits

STEPS_PER_EPOCH = 3
_SETTINGS = {
    **{"tasks": 3, "epochs": 1, "batch_size": 8, "buffer": 18, "replay_batch": 6},
    **{"hidden_dim": 24, "latent_dim": 16, "width": 2},
}


def write_images(path, classes=range(6), per_class=12):
    """Each class is a pattern of its own, under noise."""
    patterns = np.random.default_rng(0).integers(200, size=(max(classes) + 1, 8, 8))
    noise, arrays = np.random.default_rng(1), {}
    for split in ("train", "test"):
        y = arrays[f"y_{split}"] = np.repeat(classes, per_class)
        arrays[f"x_{split}"] = (patterns[y] + noise.integers(50, size=(len(y), 8, 8))).astype("u1")
    np.savez(path, **arrays)
    return str(path)


class SmallRuns:
    """By default three tasks of two classes, and one epoch of each."""

    def __init__(self, folder):
        self.folder = folder
        self.data = write_images(folder / "images.npz")

    def train(self, name, device, **settings):
        """Resumes, where the run of that name is unfinished."""
        settings = _SETTINGS | {"data": self.data, "device": str(device)} | settings
        return camels_train.train(out=self.folder / name, resume=True, **settings)

    def interrupt(self, name, device, after_epochs, **settings):
        write = RunFolder.write_checkpoint

        def write_and_stop_in_time(folder, state):
            write(folder, state)
            if state["history"]["epochs_done"] == after_epochs:
                raise InterruptedError

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RunFolder, "write_checkpoint", write_and_stop_in_time)
            with pytest.raises(InterruptedError):
                self.train(name, device, **settings)

    def checkpoint(self, name):
        return RunFolder(self.folder / name).read_checkpoint()

    def waits_by_epoch(self, device, **settings):
        """From an epoch's first step to its last, the log's waits included."""
        train_epoch, by_epoch = Trainer._train_epoch, []

        def train_and_record(*arguments):
            with recorded_waits(device) as waits:
                train_epoch(*arguments)
            by_epoch.append(waits)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Trainer, "_train_epoch", train_and_record)
            self.train("counted", device, **settings)
        return by_epoch


def assert_same_course(actual, expected, tolerance=0.0):
    for key in ("losses", "accuracy_matrix", "diagnostics"):
        torch.testing.assert_close(actual[key], expected[key], rtol=tolerance, atol=tolerance)
