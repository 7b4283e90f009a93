"""One contender's turn at a case."""

import time
from collections.abc import Callable
from typing import Any

_SECONDS_PER_TURN = {"cpu": 0.3, "cuda": 0.05}


def take_turn(benchmark: Any, run: Callable[[], object], device: str) -> Any:
    """The first call refills the caches, and tells how many fit in a turn."""
    started = time.perf_counter()
    run()
    rounds = int(_SECONDS_PER_TURN[device] / (time.perf_counter() - started))
    return benchmark.pedantic(run, rounds=max(rounds, 2))
