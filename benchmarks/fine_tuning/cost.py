"""The time of a step and the peak memory of each method. It needs Linux, and a quiet machine."""

import itertools
import multiprocessing
import statistics
import time
from typing import Any

from transformers import TrainerCallback

from fine_tuning.methods import OURS, PLAIN, Method, fine_tuned
from fine_tuning.work import Work
from peak_memory import status_bytes

STEPS = 12


class _Stopwatch(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.times.append(time.perf_counter())
        control.should_training_stop = len(self.times) > STEPS


def _measure(work: Work, name: str, results: Any) -> None:
    stopwatch = _Stopwatch()
    fine_tuned(work, Method(name, 1.0 if name in work.rivals else None), 0, stopwatch)
    seconds = statistics.median(b - a for a, b in itertools.pairwise(stopwatch.times))
    results.put((seconds, status_bytes("VmHWM")))


def report(title: str, work: Work) -> None:
    print(f"\n| {title} | seconds a step | peak of the process, MB |\n| --- | --- | --- |")
    context = multiprocessing.get_context("fork")
    for name in (PLAIN, *work.rivals, OURS):
        results = context.SimpleQueue()
        process = context.Process(target=_measure, args=(work, name, results))
        process.start()
        process.join()
        if process.exitcode != 0:
            raise RuntimeError(f"measuring {name} failed")
        seconds, peak = results.get()
        print(f"| {name} | {seconds:.2f} | {peak / 1e6:.0f} |", flush=True)
