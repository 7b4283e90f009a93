"""Running many runs: each at most once, and several at a time if asked."""

import multiprocessing
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch

from camels_train import runs, settling
from camels_train.config import Config
from camels_train.data import load_dataset
from camels_train.errors import Diverged, UserError
from camels_train.storage import RunFolder

Job = tuple[Path, Config]
Outcome = tuple[Path, dict[str, Any] | None]  # no results where the run diverged


def _run(job: Job) -> Outcome:
    path, config = job
    try:
        return path, runs.run(runs.Request(config.settings, RunFolder(path)))
    except Diverged:
        return path, None


def _start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it, and ends the pool


def run_all(jobs: Sequence[Job], workers: int) -> Iterator[Outcome]:
    """Yields each run as it ends. Finished runs are read back, and unfinished ones resumed."""
    pending = []
    for path, config in jobs:
        folder = RunFolder(path)
        if folder.is_finished():
            results = folder.read_results()
            settling.check_same_settings(config.settings, results["config"], path)
            yield path, results
        else:
            pending.append((path, config))
    if workers == 1 or not pending:
        yield from map(_run, pending)
        return
    load_dataset(pending[0][1])  # so that the workers do not download it at the same time
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    try:
        for future in as_completed([pool.submit(_run, job) for job in pending]):
            yield future.result()
    except BaseException as error:
        for worker in multiprocessing.active_children():
            worker.terminate()
        if isinstance(error, BrokenProcessPool):
            raise UserError(
                "A worker was killed, perhaps for lack of memory. Run again, with fewer --jobs."
            ) from error
        raise
    finally:
        pool.shutdown(cancel_futures=True)
