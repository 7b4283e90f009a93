"""Typed options, declared as a class's annotated attributes."""

import math
import numbers
import os
import typing
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar

from camels_train.errors import UserError

REQUIRED: Any = object()
_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_LARGEST_INTEGER = 2**63 - 1  # that torch takes


@dataclass(frozen=True)
class Option:
    default: Any = REQUIRED
    help: str = ""
    at_least: float | None = None
    above: float | None = None
    below: float | None = None
    kind: type = str
    choices: tuple[Any, ...] = ()

    def checked(self, label: str, value: Any) -> Any:
        """``value`` in the option's own type. ``label`` names the option in an error."""
        converted = self._converted(label, value)
        fault = _KINDS[self.kind] if converted is None else self._fault(converted)
        if fault:
            raise UserError(f"{label} must be {fault}, got {value}.")
        return converted

    def _converted(self, label: str, value: Any) -> Any:
        if self.kind is str:
            return os.fspath(value) if isinstance(value, str | os.PathLike) else None
        if isinstance(value, str):
            value = self._parsed(label, value)
        if self.kind is bool or isinstance(value, bool):
            return value if type(value) is self.kind else None
        if self.kind is int and isinstance(value, numbers.Integral):
            return int(value)
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            return None
        return self.kind(value) if self.kind is float or float(value).is_integer() else None

    def _parsed(self, label: str, text: str) -> Any:
        if self.kind is bool:
            return {"true": True, "false": False}.get(text.lower())
        try:
            number = float(text)
        except ValueError:
            return None
        if self.kind is int and math.isfinite(number) and not number.is_integer():
            warnings.warn(f"{label} is a count, so {text} is rounded down.", stacklevel=1)
            return math.floor(number)
        return int(text) if text.isdecimal() else number

    def _fault(self, value: Any) -> str | None:
        if self.choices and value not in self.choices:
            return f"one of {', '.join(map(str, self.choices))}"
        if self.at_least is not None and value < self.at_least:
            return f"at least {self.at_least}"
        if self.above is not None and value <= self.above:
            return f"above {self.above}"
        if self.below is not None and value >= self.below:
            return f"below {self.below}"
        if self.kind is int and value > _LARGEST_INTEGER:
            return f"at most {_LARGEST_INTEGER}"
        return None


def option(
    default: Any = REQUIRED,
    help: str = "",
    *,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> Any:
    """Stands for an option's default, where the option has bounds or must be given.

    Args:
        default: The value if none is given.
        help: What the option does.
        at_least: The least value allowed.
        above: A value that the option must exceed.
        below: A value that it must stay under.
    """
    return Option(default, help, at_least, above, below)


class Options:
    """Each annotated attribute is an option: a bool, an int, a float, a str or a Literal.

    The values are read-only, since a run stores them when it begins. `changed` gives a copy.
    """

    @classmethod
    def declared(cls) -> dict[str, Option]:
        found = {}
        for name, hint in typing.get_type_hints(cls).items():
            choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
            kind = type(choices[0]) if choices else hint
            if kind not in _KINDS:
                raise UserError(
                    f"{cls.__qualname__}.{name} must be a bool, an int, a float, a str or a "
                    f"Literal, so that a run can store it, and is {hint}."
                )
            stated = getattr(cls, name, REQUIRED)
            declared = stated if isinstance(stated, Option) else Option(stated)
            found[name] = replace(declared, kind=kind, choices=choices)
        for name in dir(cls):
            is_untyped = name not in found and not name.startswith("_")
            if is_untyped and isinstance(getattr(cls, name), (Option, *_KINDS)):
                raise UserError(f"{cls.__qualname__}.{name} needs a type, as in `{name}: float`.")
        return found

    @classmethod
    def pick(cls, settings: Mapping[str, Any]) -> Self:
        """Takes its own from a run's settings, which have been checked."""
        picked = object.__new__(cls)
        vars(picked).update({name: settings[name] for name in cls.declared()})
        return picked

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"The option {name} is read-only. Keep a value that changes elsewhere."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


_Group = TypeVar("_Group", bound=Options)


def changed(group: _Group, **changes: Any) -> _Group:
    return group.pick(vars(group) | changes)
