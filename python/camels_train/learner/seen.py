"""What a learner remembers of its rows, beside the sums."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from camels_train.data.targets import Named
from camels_train.learner.histogram import Histogram
from camels_train.learner.ledger import Entries, Ledger, sealed
from camels_train.learner.stage_data import StageData, is_numeric


@dataclass(frozen=True)
class Seen:
    ledger: Ledger = field(default_factory=Ledger)
    targets: Histogram = field(default_factory=Histogram.empty)  # if they are numbers
    retired: Sequence[str] = ()  # classes
    clock: int = 0  # the rows that have ever come, by which earlier ones fade
    unlisted_rows: int = 0  # of stages of format 1, which the ledger lacks
    version_1_inputs: dict[str, Any] | None = None  # of those stages

    def after(self, data: StageData, step: int, held_out: Tensor | None) -> Self:
        """Once it has been learned. ``held_out`` is for its new rows."""
        ledger, targets, clock = self.ledger, self.targets, self.clock
        if fixes := data.corrections:
            if fixes.seals is None:
                assert isinstance(data.target, Named)
                answers = data.target.places(fixes.part)
            else:
                answers = sealed(np.asarray(fixes.part.y), fixes.seals)
                targets = targets.minus(fixes.old).plus(np.asarray(fixes.part.y))
            ledger = ledger.with_answers(fixes.learned, answers)
        if new := data.new:
            assert held_out is not None
            steps = np.full(len(held_out), step, np.int32)
            entries = Entries(steps, held_out.numpy(), new.weights)
            ledger, clock = (
                ledger.faded(new.fading).plus(new.fingerprints, entries),
                clock + len(steps),
            )
            ledger = replace(ledger, hasher=new.hasher)
            if is_numeric(data.source.train):
                targets = targets.plus(np.asarray(data.source.train.y))
        return replace(self, ledger=ledger, targets=targets, clock=clock)

    def joined(self, other: "Seen", places: Sequence[int], steps: int) -> Self:
        """The arguments are as for `Ledger.joined`."""
        return replace(
            self,
            ledger=self.ledger.joined(other.ledger, places, steps),
            targets=self.targets.joined(other.targets),
            unlisted_rows=self.unlisted_rows + other.unlisted_rows,
        )

    def stored(self) -> dict[str, Any]:
        bins, retired = torch.from_numpy(self.targets.bins), list(self.retired)
        return vars(self) | {"ledger": self.ledger.stored(), "targets": bins, "retired": retired}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        ledger, targets = Ledger.restored(stored["ledger"]), Histogram(stored["targets"].numpy())
        return replace(cls(**stored), ledger=ledger, targets=targets)
