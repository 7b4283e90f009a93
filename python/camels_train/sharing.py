"""Dealing the slow work of `camels fit` and `learn` out to torchrun's processes.

All ranks take the same steps on the same data. Each does its share of a slow step, and then gets
the others' results, so that all end with the model of one process.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from camels_train.distributed import ALONE, Ranks
from camels_train.errors import UserError

_In = TypeVar("_In")
_Out = TypeVar("_Out")

DIFFERENT = "The processes differ in their data, their flags or their run. Give each the same."

# Only a call that every rank makes may share. Predicting on one rank must not wait for the others.
_ranks: ContextVar[Ranks] = ContextVar("ranks", default=ALONE)


def ranks() -> Ranks:
    """Those that share the work at this point."""
    return _ranks.get()


@contextlib.contextmanager
def among(own: Ranks) -> Iterator[None]:
    token = _ranks.set(own)
    try:
        yield
    finally:
        _ranks.reset(token)


def each(function: Callable[[_In], _Out], items: Iterable[_In], at_once: int = 1) -> Iterator[_Out]:
    """Like `map`. Every rank gets all results, or the first error.

    A rank takes ``at_once`` items before it waits for the others, which evens out their times.
    """
    group, left = ranks(), iter(items)
    if group.size == 1:
        yield from map(function, left)
        return
    while True:
        own: list[_Out | UserError] = []
        count = 0
        for count, item in enumerate(itertools.islice(left, at_once * group.size), start=1):
            if (count - 1) % group.size == group.rank:
                own.append(_result_or_error(function, item))
        counts, results = zip(*group.gather((count, own)), strict=True)
        if len(set(counts)) > 1:
            raise UserError(DIFFERENT)
        if count == 0:
            return
        for number in range(count):
            result = results[number % group.size][number // group.size]
            if isinstance(result, UserError):
                raise result
            yield result


def _result_or_error(function: Callable[[_In], _Out], item: _In) -> _Out | UserError:
    try:
        with among(ALONE):
            return function(item)
    except UserError as error:
        return error
