"""Wording that the readers share."""

from collections.abc import Iterable, Mapping, Sequence

from camels_train.errors import UserError

_MOST_NAMES, _MOST_PROBLEMS = 12, 20


def listed(names: Iterable[str]) -> str:
    shown = [name if name.isprintable() else repr(name) for name in names]
    rest = len(shown) - _MOST_NAMES
    return ", ".join(shown[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def with_counts(counts: Mapping[str, int]) -> str:
    return listed(f"{name} ({count:,})" for name, count in counts.items() if count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def refuse(source: object, problems: Sequence[str]) -> None:
    """Raises all of a file's problems as one error, if it has any."""
    if len(problems) == 1:
        raise UserError(f"{source}: {problems[0]}")
    if problems:
        rest = len(problems) - _MOST_PROBLEMS
        lines = [*problems[:_MOST_PROBLEMS], *([f"and {rest:,} more."] if rest > 0 else [])]
        raise UserError("\n- ".join([f"{source} has {len(problems):,} problems:", *lines]))
