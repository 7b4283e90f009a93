"""Finds out which contenders a CUDA graph can capture.

A failed capture can leave torch's stream, allocator and generator in capture mode, and would spoil
the timings after it. So each is tried first in a process of its own.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from cases import ALL_CASES, one_pass
from own_process import run_script

_MOST_PROCESSES, _SECONDS_PER_TRIAL = 8, 90


def _problem(case: str, contender: str) -> str | None:
    try:
        # The trials share the processors, so none starts a pool of compilers.
        trial = run_script(
            __file__, case, contender, timeout=_SECONDS_PER_TRIAL, TORCHINDUCTOR_COMPILE_THREADS="1"
        )
    except subprocess.TimeoutExpired:
        return f"its trial took over {_SECONDS_PER_TRIAL} s"
    if trial.returncode == 0:
        return None
    return trial.stdout.strip() or f"its trial ended with status {trial.returncode}"


def capture_problems(trials: Sequence[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """The reason for each (case, contender) that cannot be captured."""
    with ThreadPoolExecutor(min(_MOST_PROCESSES, os.cpu_count() or 1)) as pool:
        problems = pool.map(lambda trial: _problem(*trial), trials)
    return {trial: problem for trial, problem in zip(trials, problems, strict=True) if problem}


def _first_cause(error: BaseException) -> str:
    """Ending a failed capture raises an error of its own, which hides the one that matters."""
    while error.__context__ is not None and not error.__suppress_context__:
        error = error.__context__
    return f"{type(error).__name__}: {error}".splitlines()[0]


if __name__ == "__main__":
    case, contender = sys.argv[1:]
    try:
        one_pass(contender, ALL_CASES[case].inputs("cuda"))()
    except Exception as error:
        print(_first_cause(error), flush=True)
        raise
