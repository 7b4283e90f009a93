"""A run's folder: results, checkpoint and embeddings, each versioned and replaced atomically."""

import contextlib
import io
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch

from camels_train.errors import UserError

FORMAT_VERSION = 1


def write_atomically(path: Path, content: bytes) -> None:
    """A crash at any moment leaves either the old file or the new one."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise write_failed(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_failed(path: Path, error: OSError) -> UserError:
    return UserError(f"Could not write {path} ({error.strerror}). What was saved before is intact.")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{path} does not exist.") from error
    except UserError:
        raise
    except Exception as error:  # each parser has its own types for a damaged file
        raise UserError(f"{path} is damaged, or was not written by camels.") from error


def _checked(content: dict[str, Any], path: Path) -> dict[str, Any]:
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade camels-ext."
        )
    return content


def _write_tensors(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, **content}, buffer)
    write_atomically(path, buffer.getvalue())


def _read_tensors(path: Path) -> dict[str, Any]:
    with _reading(path):
        return _checked(torch.load(path, map_location="cpu", weights_only=True), path)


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

    def stage(self, number: int) -> "RunFolder":
        """The first stage is the run itself. `camels learn` adds the others inside it."""
        return self if number == 1 else RunFolder(self.path / f"stage-{number}")

    def finished_stages(self) -> int:
        count = 0
        while self.stage(count + 1).is_finished():
            count += 1
        return count

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out. A folder that was made here and never used is removed again."""
        is_new = not self.path.exists()
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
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
            with contextlib.suppress(OSError):
                Path(lock.lock_file).unlink()
                if is_new:
                    self.path.rmdir()
            lock.release()

    def clear(self) -> None:
        """Removes a run's own files. Its newest go first, so that what is left is always a run."""
        stages = [self.stage(number).path for number in range(self.finished_stages() + 1, 1, -1)]
        files = self.results_file, self.embeddings_file, self.checkpoint_file, self.metrics_file
        try:
            for folder in filter(Path.exists, stages):
                shutil.rmtree(folder)
            for file in (*files, *self.tensorboard_folder.glob("events.out.tfevents.*")):
                file.unlink(missing_ok=True)
        except OSError as error:
            raise UserError(f"Could not remove {error.filename} ({error.strerror}).") from error

    def write_results(self, results: dict[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **results}, indent=2, allow_nan=False)
        write_atomically(self.results_file, text.encode() + b"\n")

    def read_results(self) -> dict[str, Any]:
        with _reading(self.results_file):
            return _checked(json.loads(self.results_file.read_bytes()), self.results_file)

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        _write_tensors(self.checkpoint_file, state)

    def read_checkpoint(self) -> dict[str, Any]:
        return _read_tensors(self.checkpoint_file)

    def write_embeddings(self, embeddings: dict[str, Any]) -> None:
        _write_tensors(self.embeddings_file, embeddings)

    def read_embeddings(self) -> dict[str, Any]:
        return _read_tensors(self.embeddings_file)
