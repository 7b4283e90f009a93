"""Warnings go to the client that caused them. They may quote its rows, so they are not logged."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


@contextlib.contextmanager
def routed() -> Iterator[None]:
    """Around the server's life, since `warnings` has one state for all threads."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def route(message: Warning | str, category: type[Warning], *place: Any) -> None:
            collected = _collected.get()
            if collected is not None and issubclass(category, UserWarning):
                collected.append(str(message))
            else:
                show(message, category, *place)

        warnings.showwarning = route  # type: ignore[assignment]
        yield


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    """Gives the list that this thread's warnings go to."""
    # Each time, since `catch_warnings` in two threads at once can leave its own filter behind.
    warnings.filterwarnings("always", category=UserWarning, module="camels_train")
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
