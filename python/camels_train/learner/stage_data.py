"""A stage's data once it has been read."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from camels_train.config.settings import DataSettings
from camels_train.data import InputFormat, Samples, labels
from camels_train.data.inputs import Array
from camels_train.data.source import Part, Source
from camels_train.data.targets import Target
from camels_train.learner.fingerprints import Fingerprints, Hasher, Identities
from camels_train.messages import counted


class NewRows(NamedTuple):
    fingerprints: Fingerprints  # as the ledger keeps them
    hasher: Hasher
    weights: Array
    held_out: Tensor | None  # None leaves it to their embeddings
    fading: float  # of the earlier rows


class Corrections(NamedTuple):
    part: Part  # with the new labels
    learned: Array  # each row's place in the ledger
    old: Array  # a class's place, or a number
    seals: Array | None  # for numbers


@dataclass(frozen=True)
class StageData:
    """With the format and the target that learning it leaves."""

    reading: DataSettings
    source: Source
    inputs: InputFormat
    target: Target
    remarks: list[str]
    started: float
    # The rest is set by `admission.admit`. It leaves only the new rows in the source, if any are.
    rows_read: int = 0
    known_rows: int = 0
    digests: Sequence[str] = ()  # of all its rows, to know the same data again
    new: NewRows | None = None
    corrections: Corrections | None = None

    def notes(self) -> Iterator[str]:
        """What was understood of it."""
        part = self.source.train
        yield f"{part.name}: {counted(self.rows_read, 'sample')}"
        about_labels = self.target.describe(part) if self.new else ()
        for line in (*self.source.notes, *self.remarks, *about_labels):
            yield f"  {line}"

    def samples_of(self, part: Part) -> Samples:
        """A test label that the target lacks is numbered after its classes."""
        return part.samples(self.inputs, self.target.extended(part).encode(part))

    @cached_property
    def samples(self) -> Samples:
        return self.samples_of(self.source.train)

    @cached_property
    def identities(self) -> Identities:
        part = self.source.train
        return Identities.of(part, part.ids, lambda: self.samples)

    def with_findings(self, **findings: Any) -> Self:
        """Like `dataclasses.replace`, but it keeps the samples that have been read."""
        changed = copy.copy(self)
        vars(changed).update(findings)
        return changed

    def only(self, rows: Array, before: Target) -> Self:
        """With the format and the target that just those rows would leave."""
        numbers = torch.from_numpy(np.flatnonzero(rows))
        inputs, remarks = self.source.fit(numbers)
        fit = self.source.fit
        source = replace(
            self.source,
            train=self.source.train.subset(numbers),
            fit=lambda some: fit(numbers[some]),
        )
        target = before.extended(source.train)
        return replace(self, source=source, inputs=inputs, remarks=remarks, target=target)


def is_numeric(part: Part) -> bool:
    return not isinstance(part.y, labels.Labels)
