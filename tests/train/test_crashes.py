import errno
import os
import signal

import torch

from camels_train.experiments.engine.trainer import Trainer
from camels_train.experiments.runs.folder import RunFolder
from support.processes import finish, start, wait_until

FLAGS = "--tasks 3 --epochs 12 --augment crop-flip --hidden-dim 32"


def logged_lines(folder):
    return folder.metrics_file.read_bytes().count(b"\n") if folder.metrics_file.exists() else 0


def test_a_run_that_is_killed_again_and_again_ends_the_same(command):
    torch.set_num_threads(1)
    folder = RunFolder(command.folder / "run")
    partial = folder.path / "checkpoint.pt.camels-partial"
    for moment, how in [
        (lambda: logged_lines(folder) > 3, signal.SIGKILL),
        (lambda: logged_lines(folder) > 14, signal.SIGINT),
        (
            lambda: logged_lines(folder) > 28 or (logged_lines(folder) > 20 and partial.exists()),
            signal.SIGKILL,
        ),
    ]:
        process = start(
            "-m", "camels_train", "train", *FLAGS.split(), "--out", folder.path, "--resume"
        )
        wait_until(moment, process)
        process.send_signal(how)
        output = finish(process, succeeds=False)
        assert ("Interrupted" in output) == (how == signal.SIGINT)
        assert "Traceback" not in output
        assert not folder.is_finished()
    resumed, undisturbed = command.train("--resume"), command.train(FLAGS, "other")
    assert resumed | {"seconds": 0} == undisturbed | {"seconds": 0}
    assert folder.metrics_file.read_text() == (command.folder / "other/metrics.jsonl").read_text()


def test_a_full_disk_leaves_the_last_checkpoint(command, monkeypatch):
    folder, sync = RunFolder(command.folder / "run"), os.fsync

    def fill_up(descriptor):
        if logged_lines(folder) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fill_up)
    assert "No space left on device" in command.error("train --out run")
    assert folder.read_checkpoint()["history"]["epochs_done"] == 1
    assert sorted(file.name for file in folder.path.glob("[!.]*")) == [
        "checkpoint.pt",
        "metrics.jsonl",
    ]


def test_weights_that_diverge_in_an_epochs_last_step_are_not_saved(command, monkeypatch):
    step = Trainer.step

    def spoil(self, batch):
        losses = step(self, batch)
        if self.history.steps_done == 3:
            self.model.head.weight.data.fill_(torch.nan)
        return losses

    monkeypatch.setattr(Trainer, "step", spoil)
    assert "diverged" in command.error("train --out run --batch-size 5000")
    state = RunFolder(command.folder / "run").read_checkpoint()
    assert state["history"]["epochs_done"] == 2
    assert state["model"]["head.weight"].isfinite().all()


def test_a_folder_in_use_is_refused(command):
    with RunFolder(command.folder / "run").claimed():
        assert "Another process" in command.error("train --out run --overwrite")


def test_data_may_move_but_not_change(command):
    text = "a,label\n" + "".join(f"{i},{i % 2}\n" for i in range(10))
    (command.folder / "first.csv").write_text(text)
    before = command.train("--data first.csv --epochs 1")["losses"]
    (command.folder / "first.csv").rename("moved.csv")
    assert command.train("--resume --data moved.csv")["losses"] == before
    (command.folder / "moved.csv").write_text(text + "3,1\n")
    assert "is not what run was trained on" in command.error(
        "train --out run --resume --data moved.csv"
    )


def test_a_stop_in_the_first_epoch_resumes_with_the_same_settings(command, monkeypatch):
    assert "nothing to resume" in command.error("train --out run --resume")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        assert "Interrupted" in command.error("train --out run --tasks 2 --epochs 1")
    undisturbed = command.train("--tasks 2 --epochs 1", "other")
    assert command.train("--resume")["losses"] == undisturbed["losses"]
