"""Progress of the slow steps before training, for whoever wants to show it."""

from collections.abc import Callable
from contextvars import ContextVar

# Takes what is being done, how much of it is done, and the total.
listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("listener", default=None)


def report(step: str, done: int, total: int) -> None:
    if show := listener.get():
        show(step, done, total)
