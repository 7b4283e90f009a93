"""A stage's data once it has been read, and what a learner remembers in order to judge it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from camels_train.config.fitting import FitSettings
from camels_train.config.settings import DataSettings
from camels_train.data import InputFormat, Samples
from camels_train.data.messages import counted
from camels_train.data.source import Part, Source
from camels_train.data.targets import Target
from camels_train.distributed import current_ranks
from camels_train.errors import AlreadyLearned, UserError
from camels_train.learner import held_out, known_rows, migration, wild_targets
from camels_train.learner.fingerprints import Fingerprints, earlier_equals
from camels_train.learner.histogram import Histogram


@dataclass(frozen=True)
class StageData:
    """With the format and the target that learning it leaves."""

    reading: DataSettings
    source: Source
    inputs: InputFormat
    target: Target
    remarks: list[str]
    started: float
    # The rest is set by `Seen.admit`.
    known_rows: int = 0  # They are taken out of the source, unless no row would be left.
    digests: Sequence[str] = ()  # of all its rows, to know the same data again
    seen: "Seen | None" = None  # once it has been learned. None if it has no new row.

    def __post_init__(self) -> None:
        if current_ranks().size > 1:
            raise UserError("`camels fit` learns in one process. Start it without torchrun.")

    def notes(self) -> Iterator[str]:
        """What was understood of it."""
        part = self.source.train
        count = part.count + self.known_rows if self.seen else part.count
        yield f"{part.name}: {counted(count, 'sample')}"
        for line in (*self.source.notes, *self.remarks, *self.target.describe(part)):
            yield f"  {line}"

    def samples_of(self, part: Part) -> Samples:
        """A test label that the target lacks is numbered after its classes."""
        return part.samples(self.inputs, self.target.extended(part).encode(part))

    @cached_property
    def samples(self) -> Samples:
        return self.samples_of(self.source.train)

    def held_out(self, seed: int) -> Tensor | None:
        """For columns, unless the run has stages of format 1, which chose theirs at random."""
        if not self.inputs.is_raw or self.seen is None or self.seen.version_1_inputs:
            return None
        repeats = earlier_equals(self.seen.fingerprints.contents)[-len(self.samples) :]
        return held_out.by_contents(self.source.train, self.samples, repeats, seed)


@dataclass(frozen=True)
class Seen:
    """What a learner remembers of its rows, beside the sums."""

    fingerprints: Fingerprints = field(default_factory=Fingerprints)
    targets: Histogram = field(default_factory=Histogram.empty)  # if they are numbers
    version_1_inputs: dict[str, Any] | None = None  # of stages that have no fingerprints

    def admit(
        self, data: StageData, history: Sequence[Mapping[str, Any]], settings: FitSettings
    ) -> StageData:
        """The data without the rows that are known. Data that would do lasting harm is refused."""
        part = data.source.train
        own = self.fingerprints.of(part, None if part.contents else data.samples, data.target.names)
        known = known_rows.find(
            self.fingerprints, own, history, settings.known_rows, bool(settings.id_column)
        )
        stage = known.stage
        if self.version_1_inputs and settings.known_rows != "learn" and not stage:
            stage = migration.stage_of_version_1(part, data.target, self.version_1_inputs, history)
        if stage:
            raise AlreadyLearned(
                f"Stage {stage} has learned this data already, and it would count twice. If these "
                "are further rows that only equal its own, give --known-rows learn."
            )

        digests, count = own.digests(), int(known.mask.sum())
        if count == part.count:
            return replace(data, remarks=known.notes, known_rows=count)
        if count:
            rows = torch.from_numpy(np.flatnonzero(~known.mask))
            inputs, remarks = data.source.fit(rows)  # so that its categories count once too
            part, own = part.subset(rows), own.subset(rows.numpy())
            source = replace(data.source, train=part)
            data = replace(data, source=source, inputs=inputs, remarks=remarks)
        targets = self.targets
        if isinstance(part.y, np.ndarray):
            if not settings.keep_outliers:
                wild_targets.check(targets, part)
            targets = targets.plus(part.y)
        seen = replace(self, fingerprints=self.fingerprints.plus(own), targets=targets)
        remarks = [*data.remarks, *known.notes]
        return replace(data, remarks=remarks, known_rows=count, digests=digests, seen=seen)

    def stored(self) -> dict[str, Any]:
        return {
            "fingerprints": self.fingerprints.stored(),
            "targets": torch.from_numpy(self.targets.bins),
            "version_1_inputs": self.version_1_inputs,
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        fingerprints = Fingerprints.restored(stored["fingerprints"])
        return cls(fingerprints, Histogram(stored["targets"].numpy()), stored["version_1_inputs"])
