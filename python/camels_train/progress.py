"""Progress of the slow steps before training, for whoever wants to show it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Progress(NamedTuple):
    task: int  # from 0
    tasks: int
    done: float  # the share of the task
    loss: float


# Takes what is being done, how much of it is done, and the total.
listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("listener", default=None)


def report(step: str, done: int, total: int) -> None:
    if show := listener.get():
        show(step, done, total)


@contextlib.contextmanager
def following(on_progress: Callable[[Progress], None] | None) -> Iterator[None]:
    """Hands each report to ``on_progress``, unless a listener is there already."""

    def relay(_: str, done: int, total: int) -> None:
        if on_progress:
            on_progress(Progress(0, 1, done / total, math.nan))

    token = listener.set(listener.get() or relay)
    try:
        yield
    finally:
        listener.reset(token)
