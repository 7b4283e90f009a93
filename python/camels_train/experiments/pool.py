"""A pool for many runs: each at most once, and several at a time if asked."""

import multiprocessing
import signal
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch

from camels_train.config.settings import DataSettings, Settings, without_folders
from camels_train.data import load_dataset
from camels_train.errors import Diverged, UserError
from camels_train.experiments import methods, stored
from camels_train.experiments.resolution import resolve
from camels_train.experiments.runs import session
from camels_train.experiments.runs.folder import RunFolder
from camels_train.experiments.runs.request import Request

Job = tuple[Path, Settings]
Outcome = tuple[Path, dict[str, Any] | None]  # no results where the run diverged


def complete(settings: Settings) -> Settings:
    """With the defaults for the named data sets, whatever data a preset is given."""
    return resolve(settings, methods.load(settings["method"])).settings


def _run(job: Job) -> Outcome:
    path, settings = job
    request = Request(settings, RunFolder(path), resume=True, names_unused=False)
    try:
        return path, dict(session.train(request))
    except Diverged:
        return path, None


def _run_in_a_worker(job: Job) -> tuple[Outcome, list[str]]:
    """Hands its warnings to the parent, which knows how to show them."""
    with warnings.catch_warnings(record=True) as caught:
        outcome = _run(job)
    return outcome, [str(warning.message) for warning in caught]


def _start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it, and ends the pool


def run_all(jobs: Sequence[Job], workers: int) -> Iterator[Outcome]:
    """Yields each run as it ends. Finished runs are read back, and unfinished ones resumed."""
    pending = []
    for path, settings in [(path, complete(settings)) for path, settings in jobs]:
        folder = RunFolder(path).current()
        if folder.is_finished():
            results = folder.read_results()
            before = stored.from_stored(results["config"])
            stored.check_same(without_folders(settings), before, path)
            yield path, results
        else:
            pending.append((path, settings))
    if workers == 1 or not pending:
        yield from map(_run, pending)
        return
    load_dataset(DataSettings.pick(pending[0][1]))  # or the workers would all download it at once
    pool = ProcessPoolExecutor(
        min(workers, len(pending)), multiprocessing.get_context("spawn"), _start_worker
    )
    try:
        for future in as_completed([pool.submit(_run_in_a_worker, job) for job in pending]):
            outcome, sentences = future.result()
            for sentence in sentences:
                warnings.warn(sentence, stacklevel=1)
            yield outcome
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
