"""An entry for each row in the sums: how to know it again, and what it takes to subtract it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from camels_train.data.inputs import Array
from camels_train.data.targets import NO_CLASS
from camels_train.learner.fingerprints import (
    Fingerprints,
    Hasher,
    Hashes,
    Identities,
    canonical,
    places_in,
)


class Entries(NamedTuple):
    steps: Array  # in which each row was learned
    held_out: Array
    weights: Array  # as they have faded

    def subset(self, rows: Array) -> "Entries":
        return Entries(*(each[rows] for each in self))

    def plus(self, other: "Entries") -> "Entries":
        return Entries(*map(np.append, self, other))


class Narrower(NamedTuple):
    """How the rows of some steps were hashed, before their table gained columns."""

    hasher: Hasher
    first: int
    last: int


@dataclass(frozen=True)
class Ledger:
    """A number to predict is stored under its row's seal, and other labels as `Named.places`."""

    fingerprints: Fingerprints = field(default_factory=Fingerprints)
    entries: Entries = Entries(np.zeros(0, np.int32), np.zeros(0, bool), np.zeros(0))  # noqa: RUF009
    hasher: Hasher = field(default_factory=Hasher)
    merged: tuple[Hasher, ...] = ()  # those of the runs that were merged into this one
    narrower: tuple[Narrower, ...] = ()

    def __len__(self) -> int:
        return len(self.fingerprints)

    def comparable(self, rows: Identities, own: Hashes, is_numeric: bool) -> Fingerprints:
        """With today's hashes and open numbers for those that equal ``rows``. See `opened`."""
        old = self.fingerprints
        found = {name: getattr(old, name).copy() for name in ("inputs", "cores", "ids", "answers")}
        steps = self.entries.steps
        # A row has the hash of the run that learned it, over the columns that this had then.
        variants = [(n.hasher(rows), (n.first <= steps) & (steps <= n.last)) for n in self.narrower]
        everywhere = np.ones(len(self), bool)
        variants += [(each, everywhere) for each in (*(h(rows) for h in self.merged), own)]
        for hashes, applies in variants:
            for name in ("inputs", "ids", "cores"):
                places = places_in(getattr(old, name), getattr(hashes, name))
                is_same = applies & (places >= 0) & (getattr(old, name) != 0)
                found[name][is_same] = getattr(own, name)[places[is_same]]
            if is_numeric:
                numbers = opened(old.answers[is_same], hashes.seals[places[is_same]])
                found["answers"][is_same] = canonical(numbers).view(np.uint64)
        return replace(old, **found)

    def has_any(self, rows: Identities) -> bool:
        """Whether a row with the inputs of one of these has been learned."""
        own = self.hasher(rows)
        return bool(np.isin(own.inputs, self.comparable(rows, own, is_numeric=False).inputs).any())

    def seals_of(self, learned: Array, rows: Identities, given: Array) -> Array:
        """Of learned rows, each of which equals a given one. They open `Fingerprints.answers`."""
        seals = np.zeros(len(learned), np.uint64)
        for hashes in (hasher(rows) for hasher in (self.hasher, *self.merged)):
            is_theirs = self.fingerprints.cores[learned] == hashes.cores[given]
            seals[is_theirs] = hashes.seals[given[is_theirs]]
        return seals

    def plus(self, new: Fingerprints, entries: Entries) -> Self:
        fingerprints = self.fingerprints.plus(new)
        return replace(self, fingerprints=fingerprints, entries=self.entries.plus(entries))

    def without(self, rows: Array) -> Self:
        kept = np.ones(len(self), bool)
        kept[rows] = False
        fingerprints = self.fingerprints.subset(kept)
        return replace(self, fingerprints=fingerprints, entries=self.entries.subset(kept))

    def faded(self, factor: float) -> Self:
        return replace(self, entries=self.entries._replace(weights=factor * self.entries.weights))

    @property
    def classes(self) -> Array:
        return self.fingerprints.answers.view(np.int64)

    def with_answers(self, rows: Array | slice, answers: Array) -> Self:
        changed = self.fingerprints.answers.copy()
        changed[rows] = answers.view(np.uint64)
        return replace(self, fingerprints=replace(self.fingerprints, answers=changed))

    def with_classes_at(self, places: Sequence[int]) -> Self:
        return self.with_answers(slice(None), np.array([*places, NO_CLASS], np.int64)[self.classes])

    def before_new_columns(self, columns: int) -> Self:
        """``columns`` is how many a table had until now."""
        hasher, last = (
            self.hasher.for_columns(range(columns)),
            int(self.entries.steps.max(initial=0)),
        )
        return replace(self, narrower=(*self.narrower, Narrower(hasher, 1, last)))

    def joined(self, other: "Ledger", places: Sequence[int], steps: int) -> Self:
        """``places`` has those of the other's columns here, and its steps follow ``steps``."""
        merged = [each.for_columns(places) for each in (other.hasher, *other.merged)]
        narrower = [
            Narrower(each.hasher.for_columns(places), each.first + steps, each.last + steps)
            for each in other.narrower
        ]
        theirs = other.fingerprints
        if self.fingerprints.id_column:
            theirs = theirs.beside(self.fingerprints)
        entries = other.entries._replace(steps=other.entries.steps + np.int32(steps))
        return replace(
            self.plus(theirs, entries),
            merged=(*self.merged, *merged),
            narrower=(*self.narrower, *narrower),
        )

    def stored(self) -> dict[str, Any]:
        """Without what says nothing more."""
        own, entries = self.fingerprints, self.entries
        arrays = {"inputs": own.inputs.view(np.int64), "answers": own.answers.view(np.int64)}
        if ((self.classes >= NO_CLASS) & (self.classes < 2**15)).all():
            arrays["answers"] = self.classes.astype(np.int16)
        if own.ids.any():
            arrays["ids"] = own.ids.view(np.int64)
        if (own.cores != own.inputs).any():
            arrays["cores"] = own.cores.view(np.int64)
        arrays |= {"steps": entries.steps, "held_out": entries.held_out}
        if (entries.weights != 1).any():
            arrays["weights"] = entries.weights
        return {name: torch.tensor(array) for name, array in arrays.items()} | {
            "id_column": own.id_column,
            "hasher": asdict(self.hasher),
            "merged": list(map(asdict, self.merged)),
            "narrower": [(asdict(hasher), *steps) for hasher, *steps in self.narrower],
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        inputs = stored["inputs"]
        ids, cores = stored.get("ids", torch.zeros_like(inputs)), stored.get("cores", inputs)
        hashes = (t.long().numpy().view(np.uint64) for t in (inputs, cores, ids, stored["answers"]))
        weights = stored.get("weights", torch.ones(len(inputs), dtype=torch.float64))
        merged = tuple(Hasher(**each) for each in stored["merged"])
        narrower = tuple(Narrower(Hasher(**each), *steps) for each, *steps in stored["narrower"])
        return cls(
            replace(Fingerprints(*hashes), id_column=stored["id_column"]),
            Entries(stored["steps"].numpy(), stored["held_out"].numpy(), weights.numpy()),
            Hasher(**stored["hasher"]),
            merged,
            narrower,
        )


def sealed(numbers: Array, seals: Array) -> Array:
    found: Array = numbers.astype(np.float64).view(np.uint64) ^ seals
    return found


def opened(answers: Array, seals: Array) -> Array:
    """The inverse of `sealed`."""
    found: Array = (answers ^ seals).view(np.float64)
    return found
