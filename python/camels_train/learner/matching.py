"""Which learned rows are meant by rows that come with a new label, or that are to be forgotten."""

import math
from typing import NamedTuple

import numpy as np

from camels_train.data.inputs import Array
from camels_train.learner.fingerprints import (
    Fingerprints,
    earlier_equals,
    mixed,
    occurrences,
    places_in,
)

FEWEST_STOCK = 5  # equal rows, for them to be a stock phrase and not the copies of one row
_FEW_CONFLICTS = 0.02  # of the rows
_CHANCE = 0.01


class Pairs(NamedTuple):
    """Each learned row stands once at most. A given row may stand for several copies."""

    learned: Array
    given: Array

    @classmethod
    def none(cls) -> "Pairs":
        return cls(np.zeros(0, int), np.zeros(0, int))

    def plus(self, other: "Pairs") -> "Pairs":
        return Pairs(*map(np.append, self, other))


class Matcher:
    """Pairs rows by one key after another. A row that has been paired is out of the running."""

    def __init__(self, learned: int, given: int) -> None:
        self.pairs = Pairs.none()
        self.is_free, self.is_open = np.ones(learned, bool), np.ones(given, bool)

    def pair(
        self,
        learned: Array,
        given: Array,
        among: Array | bool = True,
        of: Array | bool = True,
        with_copies: bool = False,
    ) -> None:
        """One for one, the latest learned first. ``among`` and ``of`` narrow the two sides down."""
        theirs, own = np.flatnonzero(self.is_free & among)[::-1], np.flatnonzero(self.is_open & of)
        keys = learned[theirs], given[own]
        found = places_in(*(key ^ mixed(earlier_equals(key).astype(np.uint64)) for key in keys))
        if with_copies:
            is_copy = (found < 0) & (occurrences(keys[0], keys[0]) < FEWEST_STOCK)
            found[is_copy] = places_in(keys[0][is_copy], keys[1])
        new = Pairs(theirs[found >= 0], own[found[found >= 0]])
        self.is_free[new.learned], self.is_open[new.given] = False, False
        self.pairs = self.pairs.plus(new)


def to_forget(old: Fingerprints, new: Fingerprints, is_labelled: Array, are_unique: bool) -> Pairs:
    """The learned rows that are meant by ``new``. ``are_unique`` is as for `corrections`."""
    matcher, old_has_id, new_has_id = Matcher(len(old), len(new)), old.ids != 0, new.ids != 0
    matcher.pair(old.ids ^ old.inputs, new.ids ^ new.inputs, old_has_id, new_has_id, True)
    # A label only tells apart rows with equal inputs. It may have been corrected since.
    needs_no_label = ~is_labelled | are_unique | (occurrences(new.inputs, old.inputs) == 1)
    # Rows under another id are other rows, unless their inputs alone tell them.
    for among, of in [(~old_has_id, new_has_id), (True, ~new_has_id | are_unique)]:
        matcher.pair(old.contents, new.contents, among, of & is_labelled, are_unique)
        matcher.pair(old.inputs, new.inputs, among, of & needs_no_label, are_unique)
    return matcher.pairs


def corrections(
    old: Fingerprints, new: Fingerprints, *, have_ids: bool, are_unique: bool, are_known: bool
) -> Pairs:
    """The known rows that come with another label.

    Args:
        old: The rows that have been learned.
        new: Those of a stage.
        have_ids: Whether the ids stand for rows, and do not start anew in each file.
        are_unique: Whether equal inputs are one row by their nature, as texts and images are.
        are_known: Whether the user has said that they are.
    """
    matcher = Matcher(len(old), len(new))
    if not np.isin(new.inputs, old.inputs).any():
        return matcher.pairs
    old_has_id, new_has_id = ((each.ids != 0) & have_ids for each in (old, new))
    if new_has_id.any():
        is_outdated = old_has_id & ~np.isin(old.ids ^ old.contents, new.ids ^ new.contents)
        is_changed = new_has_id & ~np.isin(new.ids ^ new.contents, old.ids ^ old.contents)
        keys = old.ids ^ old.inputs, new.ids ^ new.inputs
        matcher.pair(*keys, is_outdated, is_changed, with_copies=True)
    by_id = matcher.pairs

    is_outdated = ~np.isin(old.contents, new.contents)
    is_fresh = ~np.isin(new.contents, old.contents)
    if are_unique:  # merged runs may have one row under the right label and under another
        is_fresh |= np.isin(new.inputs, old.inputs[is_outdated])
    if not are_known:  # one odd label does not overrule a stock phrase's
        copies = occurrences(old.inputs, old.inputs)
        is_outdated &= (copies < FEWEST_STOCK) | (occurrences(old.inputs, new.inputs) >= copies)
    for among, of in [(~old_has_id, is_fresh), (old_has_id, is_fresh & ~new_has_id)]:
        matcher.pair(old.inputs, new.inputs, is_outdated & among, of, with_copies=are_unique)
    found = len(set(matcher.pairs.given)) - len(set(by_id.given))
    if are_known or found == 0:
        return matcher.pairs

    # Equal inputs may also differ in their labels by nature. The rows on each side show how often.
    conflicts = max(_conflicts(old) / len(old), _conflicts(new) / max(len(new), len(old)))
    expected = (conflicts + 0.5 / len(old)) * is_fresh.sum()
    surprise = found * math.log(found / expected) - found + expected
    is_beyond_chance = found > 3 * expected and surprise > -math.log(_CHANCE) - 1
    is_evident = is_beyond_chance or (are_unique and conflicts < _FEW_CONFLICTS)
    return matcher.pairs if is_evident else by_id


def _conflicts(rows: Fingerprints) -> int:
    """How many have the inputs of another, and a label that none of those has."""
    is_alone = occurrences(rows.contents, rows.contents) == 1
    return int((is_alone & (occurrences(rows.inputs, rows.inputs) > 1)).sum())
