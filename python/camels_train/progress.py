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
def _shown_by(show: Callable[[str, int, int], None] | None) -> Iterator[None]:
    token = listener.set(show)
    try:
        yield
    finally:
        listener.reset(token)


def as_part_of(step: str, first: int, total: int) -> contextlib.AbstractContextManager[None]:
    """What is reported within it counts on from ``first``, toward that total."""
    if (show := listener.get()) is None:
        return contextlib.nullcontext()
    return _shown_by(lambda _, done, __: show(step, first + done, total))


@contextlib.contextmanager
def following(on_progress: Callable[[Progress], None] | None) -> Iterator[None]:
    """Hands each report to ``on_progress``, unless a listener is there already."""

    def relay(_: str, done: int, total: int) -> None:
        if on_progress:
            on_progress(Progress(0, 1, done / total, math.nan))

    with _shown_by(listener.get() or relay):
        yield
