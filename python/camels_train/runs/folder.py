"""A run's folder: which files are ours, how they are read, and how a run is replaced."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from camels_train.config.stored import from_stored
from camels_train.errors import UserError
from camels_train.runs import checkpoints, files

RESULTS_VERSION = 1
_EMBEDDINGS_VERSION = 1
_RESULTS = (
    *("backend", "earlier_tasks", "task_names", "output_names", "accuracy_matrix", "losses"),
    *("average_accuracy", "forgetting", "backward_transfer"),
)
# What each of our files has near its start, even if it is damaged further on.
_SIGNATURES = {
    "results.json": re.compile(rb"format_version.*rotation_step", re.DOTALL),
    "checkpoint.pt": re.compile(rb"format_version.*rotation_step", re.DOTALL),
    "embeddings.pt": re.compile(rb"format_version.*expert", re.DOTALL),
    "metrics.jsonl": re.compile(rb'\A(\Z|\{"format_version": \d+, "step": \d+, "task")'),
}
_SIGNATURE_BYTES = 2**14


def _is_ours(file: Path) -> bool:
    if not file.is_file():
        return False
    with files.reading(file), file.open("rb") as content:
        return bool(_SIGNATURES[file.name].search(content.read(_SIGNATURE_BYTES)))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.results_file = path / "results.json"
        self.checkpoint_file = path / "checkpoint.pt"
        self.embeddings_file = path / "embeddings.pt"
        self.metrics_file = path / "metrics.jsonl"
        self.tensorboard_folder = path / "tensorboard"

    def holds_a_run(self) -> bool:
        return self.results_file.exists() or self.checkpoint_file.exists()

    def is_finished(self) -> bool:
        return self.results_file.exists()

    def is_occupied(self) -> bool:
        """Whether anything is here that a new run would replace."""
        return self.holds_a_run() or self.replacement.holds_a_run() or bool(self.later_stages())

    def stage(self, number: int) -> "RunFolder":
        """The first stage is the run itself. `camels learn` adds the others inside it."""
        return self if number == 1 else RunFolder(self.path / f"stage-{number}")

    def later_stages(self) -> dict[int, "RunFolder"]:
        """All that hold a run, in order, whether or not they follow one another."""
        names = (re.fullmatch(r"stage-([1-9]\d*)", path.name) for path in self.path.glob("stage-*"))
        numbers = sorted(int(name[1]) for name in names if name and int(name[1]) > 1)
        return {n: self.stage(n) for n in numbers if self.stage(n).current().holds_a_run()}

    @property
    def replacement(self) -> "RunFolder":
        """Where --overwrite trains, so that this run stays whole until the new one is finished."""
        return RunFolder(self.path / "replacement.partial")

    def current(self) -> "RunFolder":
        """What to read. A finished replacement is the run, even before it has been moved in."""
        return self.replacement if self.replacement.is_finished() else self

    def _own_files(self) -> list[Path]:
        """Results come first, and the checkpoint last: in that order what is left is a run."""
        events = sorted(self.tensorboard_folder.glob("events.out.tfevents.*"))
        rest = self.embeddings_file, *events, self.metrics_file, self.checkpoint_file
        return [file for file in (self.results_file, *rest) if file.exists()]

    def refuse_others_files(self) -> None:
        """Files of our names are ours only in a folder that is known to be a run's."""
        present = self._own_files()
        ours = [file for file in present if file.name in _SIGNATURES and _is_ours(file)]
        if self.replacement.is_finished() or any(f.stat().st_size for f in ours):
            return
        if others := [file for file in present if file not in ours]:
            raise UserError(
                f"{others[0]} was not written by camels, and a run there would replace it. "
                "Move it away, or choose another --out."
            )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other commands out. The lock's file stays: without it, two could each lock one."""
        lock = filelock.FileLock(self.path / ".camels.lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}.") from None
        except OSError as error:
            raise UserError(
                f"Could not use {self.path} for the run ({error.strerror}). Choose another --out."
            ) from error
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = error.filename or self.path
            raise UserError(f"Could not change {place} ({error.strerror}).") from error

    def start_afresh(self) -> None:
        with self._changing():
            self._clear()
            self.path.mkdir(parents=True, exist_ok=True)

    def _clear(self) -> None:
        for stage in reversed(self.later_stages().values()):
            stage.refuse_others_files()
            stage.discard_replacement()
            stage._clear()
            for emptied in (stage.tensorboard_folder, stage.path):
                with contextlib.suppress(OSError):
                    emptied.rmdir()
        for file in self._own_files():
            file.unlink()

    def discard_replacement(self) -> None:
        """It is renamed first, so that a crash cannot leave a part of it that looks unfinished."""
        discarded = self.path / "replacement.discarded"
        with self._changing():
            shutil.rmtree(discarded, ignore_errors=True)
            if self.replacement.path.exists():
                shutil.rmtree(self.replacement.path.rename(discarded))

    def adopt_replacement(self) -> None:
        """Moves a finished one in. After a crash at any point, calling this again completes it."""
        replacement = self.replacement
        if not replacement.is_finished():
            return
        with self._changing():
            self._clear()
            for file in reversed(replacement._own_files()):
                target = self.path / file.relative_to(replacement.path)
                target.parent.mkdir(exist_ok=True)
                with file.open("rb") as source, files.replacing(target) as copy:
                    shutil.copyfileobj(source, copy)
        self.discard_replacement()

    def write_results(self, results: dict[str, Any]) -> None:
        text = json.dumps(results, indent=2, allow_nan=False)
        files.write_atomically(self.results_file, text.encode() + b"\n")

    def read_results(self) -> dict[str, Any]:
        with files.reading(self.results_file):
            results: dict[str, Any] = json.loads(self.results_file.read_bytes())
            files.check_version(results, RESULTS_VERSION, self.results_file)
            from_stored(results["config"])
            for key in (key for key in _RESULTS if key not in results):
                raise KeyError(key)
            return results

    def write_checkpoint(self, state: checkpoints.Checkpoint) -> None:
        checkpoints.write(self.checkpoint_file, state)

    def read_checkpoint(self) -> checkpoints.Checkpoint:
        return checkpoints.read(self.checkpoint_file)

    def write_embeddings(self, embeddings: dict[str, Any]) -> None:
        content = {"format_version": _EMBEDDINGS_VERSION, **embeddings}
        files.write_archive(self.embeddings_file, content)

    def read_embeddings(self) -> dict[str, Any]:
        content = files.read_archive(self.embeddings_file, _EMBEDDINGS_VERSION)
        with files.reading(self.embeddings_file):
            return {key: content[key] for key in ("expert", "final", "labels")}
