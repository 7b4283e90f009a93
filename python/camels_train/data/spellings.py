"""Which names of classes or categories are one, although programs spell them in their own ways."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_DECIMAL = re.compile(r"(\d+)[.,](\d+)", re.ASCII)
_AS_FLOAT = re.compile(r"[.,]|[eE][+-]")  # 7.0 and 1e+05, but not the code 12E3
_THOUSANDS = re.compile(r"([1-9]\d{0,2})[.,]000")
_GROUPED = re.compile(r"[1-9]\d{0,2}([., ]\d{3})+", re.ASCII)
_LONG = 10**11  # from here on, a spreadsheet saves a whole number as 1.23457E+11
TRUTH = ("true", "false")


def value(name: str) -> Decimal | None:
    return Decimal(name.replace(",", ".")) if _NUMBER.fullmatch(name) else None


def has_fraction(name: str) -> bool:
    number = value(name)
    return number is not None and number != int(number)


def _last_place(name: str) -> int:
    """What a long number's last written digit stands for: 10**6 in 1.23457E+11. Else 0."""
    number = value(name)
    if number is None or abs(number) < _LONG or "e" not in name.lower():
        return 0
    exponent = int(number.as_tuple().exponent)
    return 10**exponent if exponent > 0 or (abs(number) > 2**53 and exponent == 0) else 0


def rounding_to(name: str, others: Collection[str]) -> list[str]:
    """The numbers that a float or a spreadsheet may have shortened to this name."""
    if not (place := _last_place(name)):
        return []
    short = int(value(name) or 0)
    numbers = {other: value(other) for other in others if not _last_place(other)}
    return [
        other
        for other, number in numbers.items()
        if number and (abs(int(number) - short) < place or float(number) == float(short))
    ]


def whole(name: str) -> str:
    """3 for 3.0. Any other name stays as it is."""
    number = value(name)
    if number is None or has_fraction(name) or not _AS_FLOAT.search(name) or _last_place(name):
        return name
    return str(int(number))


def within_a_column(names: Sequence[str], known: Collection[str]) -> list[str]:
    """3.0 is 3, unless the column has codes such as 3.1, or the model has a 3.0."""
    names = _without_grouping(names, known)
    if any(map(has_fraction, names)):
        return list(names)
    kept, present = set(known), set(names)
    for name in names:  # beside 1, 1,000 is a thousand
        if (grouped := _THOUSANDS.fullmatch(name)) and grouped[1] in present:
            kept.add(name)
    return [name if name in kept else whole(name) for name in names]


def _without_grouping(names: Sequence[str], known: Collection[str]) -> list[str]:
    """1,000 is the model's 1000, unless it also has what that is as a fraction."""
    found = {}
    for name in filter(_GROUPED.fullmatch, set(names) - set(known)):
        digits = re.sub(r"\D", "", name)
        if digits in known and not any(value(name) == (value(k) or "") for k in known):
            found[name] = digits
    return [found.get(name, name) for name in names]


def _meaning(name: str) -> Decimal | str:
    number = value(name)
    if number is not None:
        return number
    return name.lower() if name.lower() in TRUTH else name


def _by_meaning(names: Collection[str]) -> dict[Decimal | str, list[str]]:
    groups = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[_meaning(name)].append(name)
    return groups


def _decimals(name: str) -> str:
    parts = _DECIMAL.fullmatch(name)
    return parts[2] if parts else ""


def are_sections(names: Collection[str]) -> bool:
    """Whether 2.10 stands beside 2.1 as the tenth of a count, and not as a padded amount."""
    present, has_twins = set(names), False
    for name in present:
        decimals = _decimals(name)
        if len(decimals) > 1 and decimals.startswith("0"):
            return False
        if len(decimals) > 1 and decimals.endswith("0") and name[:-1] in present:
            before = f"{name[: -len(decimals)]}{int(decimals) - 1}"
            if decimals != "10" and before not in present:
                return False
            has_twins = True
    return has_twins


def _is_another_code(name: str, twin: str, names: Collection[str], known: Collection[str]) -> bool:
    """Whether the other names show that zeros at the end count, as in the sections 2.1 and 2.10."""
    own, twins = _decimals(name), _decimals(twin)
    if not (own and twins and has_fraction(name)) or own == twins:
        return False
    codes = [_decimals(other) for other in names if has_fraction(other)]
    if len(own) < len(twins):  # a program that dropped this zero would have dropped them all
        return any(code.endswith("0") for code in codes)
    if any(len(code) != len(own) for code in codes):  # one that added it would have padded them all
        return True
    # 2.10 follows 2.9, and 2.11 follows it, unless the file pads the known 2.9 as well.
    section = name[: -len(own)]
    before, after = f"{section}{int(own) - 1}", f"{section}{int(own) + 1}"
    is_next = before in known and not any(value(other) == value(before) for other in names)
    return is_next or (after in names and after not in known)


def as_known(names: Sequence[str], known: Collection[str]) -> list[str]:
    """Each of a file's names, or the model's own spelling of it.

    7, 7.0 and 007 are one if the file has just one of them and so has the model. Names that either
    holds apart stay apart. TRUE is True, and so is 1 if there are just the two.
    """
    known, present = set(known), set(names)
    if not known or present <= known:
        return list(names)
    truths = {name.lower(): name for name in known}
    if truths.keys() == set(TRUTH) and present <= {"0", "1", ""}:
        return [name and truths["true" if name == "1" else "false"] for name in names]
    if known == {"0", "1"} and {name.lower() for name in present} <= {*TRUTH, ""}:
        return [name and str(int(name.lower() == "true")) for name in names]
    in_file, in_model = _by_meaning(present), _by_meaning(sorted(known))
    shortened = {other: rounding_to(other, present) for other in known if _last_place(other)}
    claims = defaultdict(list)
    for name in present - known:
        meaning = _meaning(name)
        if isinstance(meaning, Decimal) and len(in_file[meaning]) > 1:
            continue
        twins = in_model.get(meaning) or rounding_to(name, known)
        twins = twins or [other for other, full in shortened.items() if name in full]
        if len(twins) == 1 and not _is_another_code(name, twins[0], present, known):
            claims[twins[0]].append(name)
    renamed = {
        name: twin
        for twin, own in claims.items()
        for name in own
        if twin.lower() in TRUTH or (len(own) == 1 and twin not in present)
    }
    return [renamed.get(name, name) for name in names]
