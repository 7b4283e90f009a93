"""How earlier rows were coded, so that they can be taken out of the sums as they went in."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from camels_train.data.inputs import Array
from camels_train.learner.columns.coding import Slot


class Revision(NamedTuple):
    """Of the coding, as the rows of some steps saw it."""

    first: int
    last: int
    changed: list[Slot]  # as they were before
    added: list[str]  # the names of slots, which are 0 in those rows
    is_carried: bool = False  # so that the sums hold those rows only roughly, in the new coding

    @classmethod
    def between(
        cls, before: Sequence[Slot], after: Sequence[Slot], last: int, is_carried: bool
    ) -> "Revision":
        old = {slot.name: slot for slot in before}
        added = [slot.name for slot in after if slot.name not in old]
        changed = [old[slot.name] for slot in after if old.get(slot.name, slot) != slot]
        # An input without weight needs no centre, which may be the cell of a row that is gone.
        changed = [slot if slot.weight else slot._replace(centre=0.0) for slot in changed]
        return cls(1, last, [] if is_carried else changed, added, is_carried)

    def covers(self, steps: Array) -> Array:
        return (self.first <= steps) & (steps <= self.last)


@dataclass(frozen=True)
class Past:
    revisions: tuple[Revision, ...] = ()  # the oldest first

    def plus(self, revision: Revision) -> Self:
        if not (revision.changed or revision.added or revision.is_carried):
            return self
        earlier = self.revisions
        if revision.is_carried:  # from now on, the sums hold all rows under today's scales
            earlier = tuple(each._replace(changed=[]) for each in earlier if each.added)
        return type(self)((*earlier, revision))

    def joined(self, other: "Past", steps: int) -> Self:
        """The other's steps follow ``steps``."""
        moved = (r._replace(first=r.first + steps, last=r.last + steps) for r in other.revisions)
        return type(self)((*self.revisions, *moved))

    def of_only(self, steps: Array) -> Self:
        """Without the revisions that concern no row of those steps."""
        distinct = np.unique(steps)
        return type(self)(tuple(each for each in self.revisions if each.covers(distinct).any()))

    def of_inputs(self, names: Collection[str]) -> Self:
        """Without the names of any others, such as a category whose rows have been erased."""
        return type(self)(
            tuple(
                each._replace(
                    changed=[slot for slot in each.changed if slot.name in names],
                    added=[name for name in each.added if name in names],
                )
                for each in self.revisions
            )
        )

    def is_blurred(self, steps: Array) -> Array:
        carried = [each.covers(steps) for each in self.revisions if each.is_carried]
        found: Array = np.any([np.zeros(len(steps), bool), *carried], axis=0)
        return found

    def absent(self, step: int) -> set[str]:
        return {
            name
            for each in self.revisions
            if each.first <= step <= each.last
            for name in each.added
        }

    def slots(self, today: Sequence[Slot], step: int) -> list[Slot]:
        """Today's inputs, as the rows of that step have them."""
        slots, is_carried = {slot.name: slot for slot in today}, False
        for revision in reversed(self.revisions):
            if revision.first <= step <= revision.last:
                is_carried |= revision.is_carried
                slots |= {slot.name: slot for slot in revision.changed if slot.name in slots}
                for name in set(revision.added) & set(slots):
                    # Carrying fills in any input that made-up rows can tell.
                    if not is_carried or slots[name].part == "category":
                        slots[name] = slots[name]._replace(weight=0.0)
        return list(slots.values())

    def stored(self) -> list[Any]:
        return [tuple(r._replace(changed=list(map(tuple, r.changed)))) for r in self.revisions]  # type: ignore[arg-type]

    @classmethod
    def restored(cls, stored: list[Any]) -> Self:
        revisions = (Revision(*each) for each in stored)
        return cls(tuple(r._replace(changed=[Slot(*s) for s in r.changed]) for r in revisions))
