"""Which rows of a stage have been learned before, and which only equal such rows by nature."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from camels_train.data.inputs import Array
from camels_train.errors import UserError
from camels_train.learner.fingerprints import Fingerprints, earlier_equals
from camels_train.messages import counted

_SIGNIFICANT, _CERTAIN = math.log(1e3), math.log(1e6)  # as minus the logarithm of a chance
_MOST_BY_CHANCE, _ROWS_TO_JUDGE = 3, 100
_FEWEST_STOCK = 4  # times that a row has come, to count as one that repeats by nature
_MOST_DOUBT = 0.05  # the share of a stage's rows that may be skipped wrongly
_WINDOW, _FEWEST_CHANGES = 64, 8
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Known(NamedTuple):
    mask: Array
    notes: list[str]
    stage: int | None = None  # if one learned just this data


class _Counts(NamedTuple):
    """For each distinct content, its rows among the old and the new; and each new row's content."""

    old: Array
    new: Array
    places: Array

    @classmethod
    def of(cls, old: Array, new: Array) -> "_Counts":
        distinct, places = np.unique(np.append(old, new), return_inverse=True)
        theirs, own = np.split(places, [len(old)])
        size = len(distinct)
        return cls(np.bincount(theirs, minlength=size), np.bincount(own, minlength=size), own)

    def first(self, numbers: Array) -> Array:
        """Marks that many new rows of each content."""
        found: Array = earlier_equals(self.places) < numbers[self.places]
        return found


def find(
    old: Fingerprints,
    new: Fingerprints,
    history: Sequence[Mapping[str, Any]],
    policy: str,
    are_ids_stated: bool,
    is_corrected: Array | bool = False,
) -> Known:
    """``policy`` is --known-rows."""
    if policy == "learn":
        return Known(np.zeros(len(new), bool), [])
    if np.isin(new.contents, old.contents).all() and (stage := _stage_of_just_these(new, history)):
        return Known(np.ones(len(new), bool), [], stage)

    notes = []
    mask, is_changed = _matches(old, new, policy, are_ids_stated)
    mask |= is_corrected
    if not mask.all():
        mask[~mask] = _near_matches(old, new.subset(~mask), policy, are_ids_stated)
    if changed := int((is_changed & ~mask).sum()):
        rows = counted(changed, "row")
        notes.append(f"Learned as new: {rows} with a known {new.id_column!r} and other values.")
    if repeats := int(np.isin(new.contents[~mask], old.contents).sum()):
        advice = "" if new.ids.any() else " If they are not, give --id-column or --known-rows skip."
        notes.append(
            f"{counted(repeats, 'row')} with the values of an earlier one: taken for real repeats, "
            f"and learned.{advice}"
        )
    return Known(mask, notes)


def _stage_of_just_these(new: Fingerprints, history: Sequence[Mapping[str, Any]]) -> int | None:
    """Unless the rows are so few and alike that two stages may be equal by chance."""
    counts = np.unique(new.contents ^ new.ids, return_counts=True)[1]
    in_order = -(counts * np.log(counts / len(new))).sum()
    in_any_order = (np.log(2 * np.pi * counts).sum() - np.log(2 * np.pi * len(new))) / 2
    for digest, surprise in zip(new.digests(), (in_order, in_any_order), strict=True):
        for stage in history:
            if digest in stage["digests"] and surprise > _CERTAIN:
                return int(stage["stage"])
    return None


def _matches(
    old: Fingerprints, new: Fingerprints, policy: str, are_ids_stated: bool
) -> tuple[Array, Array]:
    """The known rows, and those that have a known id but other values."""
    has_id = new.ids != 0
    is_again = has_id & np.isin(new.ids, old.ids)
    pairs = _Counts.of(old.ids ^ old.contents, new.ids ^ new.contents)
    is_same = has_id & (pairs.old[pairs.places] > 0)
    is_changed = is_again & ~is_same
    if are_ids_stated:  # a row may also stand twice in the file
        is_same |= has_id & ~pairs.first(np.ones_like(pairs.new))
    elif not has_id.any() or _start_anew(old, new, is_again, is_changed):
        mask = _by_contents(old.contents, new.contents, new.are_detailed, policy)
        return mask, np.zeros_like(mask)
    elif policy == "auto" and is_changed.sum() > max(
        _MOST_BY_CHANCE, _MOST_DOUBT * (~is_same).sum()
    ):
        raise UserError(
            f"{counted(is_again.sum(), 'row')} of {len(new):,} have a known {new.id_column!r}, and "
            f"{is_changed.sum():,} of those have other values than before. Give --known-rows learn "
            "if all are further observations, or --known-rows skip to leave out the unchanged ones."
        )

    # Where one side has no id, the contents must tell.
    for theirs, own in [(old.ids == 0, has_id), (slice(None), ~has_id)]:
        rest = own & ~is_same
        is_same[rest] = _by_contents(
            old.contents[theirs], new.contents[rest], new.are_detailed, policy
        )
    return is_same, is_changed


def may_start_anew(ids: Iterable[str]) -> bool:
    """Whether they could be the numbers of a file's rows, some of which may have been left out."""
    numbers = [int(found[1]) for each in ids if (found := re.fullmatch(r"\D*(\d{1,18})", each))]
    return bool(numbers) and min(numbers) <= len(numbers)


def ids_start_anew(old: Fingerprints, new: Fingerprints) -> bool:
    """Whatever the labels are."""
    old, new = (replace(each, answers=np.zeros_like(each.answers)) for each in (old, new))
    is_again = (new.ids != 0) & np.isin(new.ids, old.ids)
    is_changed = is_again & ~np.isin(new.ids ^ new.inputs, old.ids ^ old.inputs)
    return _start_anew(old, new, is_again, is_changed)


def _start_anew(old: Fingerprints, new: Fingerprints, is_again: Array, is_changed: Array) -> bool:
    """Whether rows with the same id differ half as often as any two do, as under row numbers."""
    if not new.ids_may_start_anew:
        return False
    counts = np.unique(np.append(old.contents, new.contents), return_counts=True)[1]
    unlike = 1 - (counts * (counts - 1.0)).sum() / max(counts.sum() * (counts.sum() - 1.0), 1)
    return bool(is_again.any() and is_changed.sum() >= unlike * is_again.sum() / 2)


def _near_matches(old: Fingerprints, new: Fingerprints, policy: str, are_ids_stated: bool) -> Array:
    """Rows that would be known but for their id, or for the columns outside their core."""
    found = np.zeros(len(new), bool)
    if (old.cores != old.inputs).any() or (new.cores != new.inputs).any():
        theirs, own = (replace(each, inputs=each.cores) for each in (old, new))
        is_again = (new.ids != 0) & np.isin(new.ids, old.ids)
        found = is_again & np.isin(own.ids ^ own.contents, theirs.ids ^ theirs.contents)
        if not new.ids.any() or _start_anew(theirs, own, is_again, is_again & ~found):
            found = _by_contents(theirs.contents, own.contents, False, "guess")
        found &= ~np.isin(new.contents, old.contents)
        what = "columns that were constant, empty or absent at first, such as an export's date"
    if not found.any() and new.are_detailed and new.ids.any() and not are_ids_stated:
        found, what = _by_contents(old.contents, new.contents, False, "guess"), repr(new.id_column)
    if found.any() and policy == "auto":
        raise UserError(
            f"{counted(found.sum(), 'row')} differ from learned ones only in {what}. Give "
            "--known-rows skip if they are the same rows, or --known-rows learn if not."
        )
    return found


def _by_contents(old: Array, new: Array, are_detailed: bool, policy: str) -> Array:
    """The policy "guess" is "auto" without the stop."""
    if not np.isin(new, old).any():
        return np.zeros(len(new), bool)
    if policy == "skip":
        counts = _Counts.of(old, new)
        return counts.first(counts.old)
    mask = _in_known_order(old, new)
    if not mask.all():
        counts = _Counts.of(old, new[~mask])
        mask[~mask], doubt = _beyond_chance(counts, are_detailed)
        if policy == "auto" and doubt > _MOST_DOUBT * len(new):
            raise UserError(
                f"{counted(np.isin(new, old).sum(), 'row')} of {len(new):,} have the values of "
                "rows that were learned. Some are an overlap, but rows also repeat by nature here, "
                "so it is unclear which. Give --id-column, or --known-rows skip or --known-rows "
                "learn."
            )
    return mask


def _in_known_order(old: Array, new: Array) -> Array:
    """Rows within a long, irregular sequence that has come before, as in exports by date."""
    if min(len(old), len(new)) < _WINDOW:
        return np.zeros(len(new), bool)

    def windows(contents: Array) -> Array:
        hashes = np.zeros(len(contents) - _WINDOW + 1, np.uint64)
        for start in range(_WINDOW):
            hashes = (hashes ^ hashes >> np.uint64(29)) * _ODD + contents[start:][: len(hashes)]
        return hashes

    def in_windows(values: Array) -> Array:
        return np.convolve(values, np.ones(_WINDOW), "valid")

    rows, runs = _Counts.of(old, new), _Counts.of(windows(old), windows(new))
    surprises = -np.log((rows.old + rows.new)[rows.places] / (len(old) + len(new)))
    is_known = (runs.old[runs.places] > 0) & (runs.new[runs.places] == 1)
    is_known &= in_windows(surprises) > math.log(len(old) * len(new)) + _CERTAIN
    is_known &= in_windows(np.r_[False, new[1:] != new[:-1]]) >= _FEWEST_CHANGES
    return np.convolve(is_known, np.ones(_WINDOW)) > 0


def _beyond_chance(counts: _Counts, are_detailed: bool) -> tuple[Array, float]:
    """The known rows, and how many of them may be wrong. It judges by contents that came twice.

    If rows repeat by nature, such a pair falls within the old or the new rows as often as chance
    has it. With a share s of new rows, 2s(1 - s) of the pairs then have a row on each side. An
    overlap adds only such pairs. So for files of one size, 20 pairs within them explain 20 across
    them, and not 200.
    """
    old, new = counts.old, counts.new
    pairs, across = int((old + new == 2).sum()), int(((old == 1) & (new == 1)).sum())
    share = new.sum() / (old.sum() + new.sum())
    chance = 2 * share * (1 - share)
    never_repeat = old.max() == 1 and (new <= 1).all()
    matches = int(np.minimum(old, new).sum())
    if matches == new.sum() and old[old > 1].sum() + 1 < _MOST_DOUBT * old.sum():
        return np.ones(matches, bool), 0.0  # as when a client sends a row again
    is_evident = are_detailed or (old.sum() >= _ROWS_TO_JUDGE and matches > _MOST_BY_CHANCE)
    if not (never_repeat and is_evident) and _surprise(across, pairs, chance) < _SIGNIFICANT:
        return np.zeros(new.sum(), bool), 0.0

    # The rows that came once show what share of the old rows has come again.
    natural, singles = (pairs - across) * chance / (1 - chance), int((old == 1).sum())
    overlap = max((((old == 1) & (new > 0)).sum() - natural) / singles, 0)
    is_stock = old >= _FEWEST_STOCK
    known = np.minimum(np.where(is_stock, (overlap * old).round(), old), new)
    doubt = (natural + known[(old > 1) & ~is_stock].sum()) * (1 - overlap)
    doubt += old[is_stock & (new > 0)].sum() * math.sqrt(overlap * (1 - overlap) / singles)
    return counts.first(known), float(doubt)


def _surprise(hits: int, trials: int, chance: float) -> float:
    """Minus the logarithm of Chernoff's bound on the chance of so many hits."""
    if hits <= trials * chance:
        return 0.0
    sides = (hits, chance), (trials - hits, 1 - chance)
    return sum(count * math.log(count / (trials * p)) for count, p in sides if count)
