"""Metrics that can be followed while a run trains: JSON lines, and optionally TensorBoard."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from camels_train.errors import UserError
from camels_train.experiments.runs.folder import RunFolder
from camels_train.store.files import write_atomically, write_failed

_FORMAT_VERSION = 1


def tensorboard_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError("--tensorboard needs it installed: pip install tensorboard") from error
    return SummaryWriter


def _lines_up_to(folder: RunFolder, step: int) -> bytes:
    def is_kept(line: bytes) -> bool:
        try:
            return line.endswith(b"\n") and bool(json.loads(line)["step"] <= step)
        except (ValueError, KeyError, TypeError):
            return False

    written = folder.metrics_file.read_bytes() if folder.metrics_file.exists() else b""
    kept = itertools.takewhile(is_kept, written.splitlines(keepends=True))
    return b"".join(kept)


class LiveLog:
    """Drops what an interrupted run logged after ``first_step``, as those steps are repeated."""

    def __init__(self, folder: RunFolder, first_step: int, tensorboard: bool) -> None:
        self._folder = folder
        self._board = None
        with self._writing():
            write_atomically(folder.metrics_file, _lines_up_to(folder, first_step))
            if tensorboard:
                path = str(folder.tensorboard_folder)
                self._board = tensorboard_writer()(path, purge_step=first_step + 1, flush_secs=5)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_failed(self._folder.metrics_file, error) from error

    def write(self, step: int, task: int, kind: str, values: dict[str, float]) -> None:
        record = {"format_version": _FORMAT_VERSION, "step": step, "task": task, kind: values}
        with self._writing():
            with self._folder.metrics_file.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
            if self._board is not None:
                for name, value in values.items():
                    self._board.add_scalar(f"{kind}/{name}", value, step)

    def write_scores(self, step: int, measure: str, seen: list[float]) -> None:
        scores = {f"task {task + 1}": score for task, score in enumerate(seen)}
        self.write(step, len(seen) - 1, measure, scores | {"mean": fmean(seen)})

    def close(self) -> None:
        if self._board is not None:
            with self._writing():
                self._board.close()
