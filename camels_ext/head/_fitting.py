"""What a head has made of its sums, and how it makes that anew when they have changed."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head import _calibration, _penalty, _recoding, _tagging
from camels_ext.head._calibration import Calibration
from camels_ext.head._features import Features
from camels_ext.head._grams import DenseFactor
from camels_ext.head._solution import ALL, TRAINED, Options, Solution
from camels_ext.head._solving import Inverse
from camels_ext.head._sums import NO_CLASS, Sums
from camels_ext.head._tagging import Tagging

_MOST_WAITING = 2048
# For a quick solve, the rows since the last solve and since the last factor, and the share of all
# rows since the penalty was chosen.
_MOST_UNSOLVED, _MOST_UNFACTORED, _MOST_UNTUNED = 64, 256, 0.1
_PER_RELABELLED = 10  # rows. New labels change the noise, and so move the penalty far more.
_ENCODERS_ROUNDING = 2**-11  # several times what it leaves in the sums of a row that is taken out
_MOST_ROUNDING = 0.01  # that may move an eigenvalue, in penalties
_SAME_ROW = 1e-2  # a distance, at unit length


@dataclass
class Tuning:
    """The penalty, and what has happened to the sums since it was chosen."""

    penalty: float = 0.0
    rows_then: float = 0.0  # in the sums at the last solve
    unsolved: float = math.inf  # rows that have changed since then. Infinite if more has.
    untuned: float = math.inf  # the same since the penalty was chosen
    has_lost_rows: bool = False  # since the last solve
    is_recoded: bool = False  # ever, so that the sums are only near those of the rows
    part_weights: Tensor = field(default_factory=lambda: torch.empty(0, device="cpu"))
    # A head that was stored before there were cosines goes on without. Its calibration needs that.
    uses_cosines: bool = False


@dataclass
class Waiting:
    """Held-out rows, kept until `solve` has calibrated on them."""

    rows: Tensor
    y: Tensor

    def with_classes_at(self, places: Tensor) -> "Waiting":
        if self.y.dtype != torch.bool:
            return replace(self, y=places[self.y])
        y = self.y.new_zeros(len(self.y), int(places.max()) + 1)
        own = places[: self.y.shape[1]]
        y[:, own[own != NO_CLASS]] = self.y[:, own != NO_CLASS]
        return replace(self, y=y)


@dataclass
class Fit:
    """Its parts are replaced and never changed, so a shallow copy is independent."""

    tuning: Tuning = field(default_factory=Tuning)
    waiting: Waiting | None = None
    solved: Solution | None = None
    trial: Solution | None = None  # without the held-out rows
    calibration: Calibration | None = None
    tagging: Tagging | None = None  # for tags, in the place of the calibration's sharpness
    inverse: Inverse | None = None  # for a quick solve. It is never stored.

    def note_change(
        self, rows: float = math.inf, are_relabelled: bool = False, **flags: Any
    ) -> None:
        """Before the sums change. ``flags`` are those of `Tuning`."""
        unsolved = self.tuning.unsolved + rows
        untuned = self.tuning.untuned + rows * (_PER_RELABELLED if are_relabelled else 1)
        self.tuning = replace(self.tuning, unsolved=unsolved, untuned=untuned, **flags)
        unfactored = self.inverse.corrections.shape[1] + rows if self.inverse else 0
        if unsolved > _MOST_UNSOLVED or unfactored > _MOST_UNFACTORED:
            self.inverse = None

    def keep_waiting(self, features: Features, rows: Tensor, y: Tensor) -> None:
        if self.waiting is not None:
            both = [self.waiting.y, y]
            if y.dtype == torch.bool:  # either may have further tags
                width = max(each.shape[1] for each in both)
                both = [F.pad(each, (0, width - each.shape[1])) for each in both]
            rows, y = torch.cat([self.waiting.rows, rows]), torch.cat(both)
        kept = features.tickets(rows).argsort()[:_MOST_WAITING]
        self.waiting = Waiting(rows[kept], y[kept])

    def uncalibrate(self, features: Features, rows: Tensor, y: Tensor, among: int) -> None:
        """Takes back some of the held-out rows, of which there were ``among``.

        Bad ones would otherwise blunt the logits, and lower the threshold of `known`, for good.
        """
        known = [rows[:0, 0]]
        for some, labels in zip(rows.split(_MOST_WAITING), y.split(_MOST_WAITING), strict=True):
            if (waiting := self.waiting) is not None:
                is_same = torch.cdist(some, waiting.rows) < _SAME_ROW
                stays, was_measured = ~is_same.any(dim=0), ~is_same.any(dim=1)
                self.waiting = Waiting(waiting.rows[stays], waiting.y[stays])
                some, labels = some[was_measured], labels[was_measured]
            if self.trial and self.calibration and len(some):
                losses, own = _measure(features, Waiting(some, labels), self.trial)
                if self.tagging is None:
                    self.calibration = self.calibration.without_losses(losses)
                else:
                    left = self.tagging.counts - self.calibration.oldest_share * losses
                    self.tagging = replace(self.tagging, counts=left.clamp(min=0))
                known.append(own)
        if self.calibration and len(gone := torch.cat(known)):
            self.calibration = self.calibration.without_known(
                gone, len(gone) / max(among, len(gone))
            )

    def fade(self, factor: float) -> None:
        self.tuning = replace(self.tuning, penalty=factor * self.tuning.penalty)
        if self.calibration is not None:
            self.calibration = self.calibration.discounted(factor, factor)
        if self.tagging is not None:
            self.tagging = replace(self.tagging, counts=factor * self.tagging.counts)
        if self.inverse is not None:
            is_slight = self.inverse.fading * factor > 1 / 2
            self.inverse = self.inverse.faded(factor) if is_slight else None

    def merge(self, other: "Fit", features: Features) -> None:
        if other.waiting is not None:
            self.keep_waiting(features, other.waiting.rows, other.waiting.y)
        if (theirs := other.calibration) is not None:
            self.calibration = self.calibration.plus(theirs) if self.calibration else theirs
        if other.tagging is not None:
            own = self.tagging.counts if self.tagging else 0
            self.tagging = replace(other.tagging, counts=other.tagging.counts + own)
        self.note_change(
            has_lost_rows=self.tuning.has_lost_rows or other.tuning.has_lost_rows,
            is_recoded=self.tuning.is_recoded or other.tuning.is_recoded,
        )

    def cleaned(self, sums: Sums, options: Options) -> Sums:
        """Of what a subtraction leaves, which would still point to the rows that are gone."""
        tuning = self.tuning
        if tuning.has_lost_rows and tuning.is_recoded:
            sums = _recoding.repaired(sums)
        elif tuning.has_lost_rows:
            # A row may come back rounded otherwise, as by an encoder. This drowns the difference.
            step = _ENCODERS_ROUNDING * sums.typical_weight
            if tuning.penalty:
                step = min(step, _MOST_ROUNDING * tuning.penalty / math.sqrt(len(sums.grams)))
            sums.round(step)
        sums.clear_the_empty(has_classes=options.target != "numbers")
        return sums

    def anew(self, sums: Sums, features: Features, options: Options, quick: bool) -> "Fit":
        def solution(inverse: Inverse, parts: slice) -> Solution:
            return Solution.of(inverse, sums, parts, features.linear, options)

        tuning, rows = self.tuning, float(sums.rows.sum())
        is_slight = tuning.unsolved <= _MOST_UNSOLVED and tuning.untuned <= _MOST_UNTUNED * rows
        if quick and is_slight and self.trial is not None:
            trial, untuned = self.trial.widened(sums.cross.shape[2]), tuning.untuned
            inverse, weights = self.inverse or self.inverse_of(sums, features), tuning.part_weights
        else:
            self.inverse = None  # to make room
            grams, untuned = sums.both_grams(), 0.0
            is_numeric = options.target == "numbers"
            penalty, weights = _penalty.choose(sums, grams, features, is_numeric, options.drifts)
            scales = features.penalty_scales(weights)
            trial = solution(Inverse.of(grams[0], sums.cross[0], penalty, scales), TRAINED)
            inverse = Inverse.of(grams[0].plus(grams.pop()), sums.cross.sum(dim=0), penalty, scales)
        solved = solution(inverse, ALL)
        is_kept = quick and isinstance(inverse.factor, DenseFactor)  # any other holds the rows
        if not is_kept:
            sums.settled()
        calibration, tagging = self._calibrated(features, trial, solved, rows, options)
        return Fit(
            replace(
                tuning,
                penalty=inverse.penalty,
                rows_then=rows,
                unsolved=0.0,
                untuned=untuned,
                has_lost_rows=False,
                part_weights=weights,
            ),
            solved=solved,
            trial=trial,
            calibration=calibration,
            tagging=tagging,
            inverse=inverse if is_kept else None,
        )

    def inverse_of(self, sums: Sums, features: Features) -> Inverse:
        """Under the penalty that was last chosen."""
        scales = features.penalty_scales(self.tuning.part_weights)
        return Inverse.of_all(sums, self.tuning.penalty, scales)

    def _calibrated(
        self, features: Features, trial: Solution, solved: Solution, rows: float, options: Options
    ) -> tuple[Calibration, Tagging | None]:
        device, has_tags, share = solved.weights.device, options.target == "tags", 1.0
        calibration = self.calibration or Calibration.empty(device)
        if self.solved is not None:  # rows that met a smaller model say less about today's
            before, now = (int(each.offsets.isfinite().sum()) for each in (self.solved, solved))
            classes, earlier = min(before / max(now, 1), 1), min(self.tuning.rows_then / rows, 1)
            share = earlier if has_tags else classes**2
            calibration = calibration.discounted(share, earlier)
        so_far = (self.tagging or Tagging.empty(device)).counts if has_tags else calibration.losses
        losses, known = torch.zeros_like(so_far), calibration.known[:0]
        if self.waiting is not None:
            losses, known = _measure(features, self.waiting, trial)
        calibration = calibration.with_known(known, torch.ones_like(known))
        if has_tags:
            return calibration, Tagging.of(share * so_far + losses)
        return calibration.with_losses(losses), None


def _measure(features: Features, held_out: Waiting, trial: Solution) -> tuple[Tensor, Tensor]:
    """The rows' losses and their `known`, as far as the trial solution has their classes.

    For tags, the counts of their scores stand in the place of the losses.
    """
    rows, y = held_out.rows, held_out.y
    if y.is_floating_point():
        found, scores, losses = features(rows), None, Calibration.empty(rows.device).losses
    elif y.dtype == torch.bool:
        found, is_learned = features(rows), trial.offsets.isfinite()
        scores, y = found @ trial.weights, F.pad(y, (0, len(is_learned) - y.shape[1]))
        losses = _tagging.counts_of(scores[:, is_learned], y[:, is_learned])
    else:
        is_learned = torch.isin(y, trial.offsets.isfinite().nonzero()[:, 0])
        found = features(rows[is_learned])
        scores = found @ trial.weights
        losses = _calibration.losses_of(trial.logits(scores, 1.0), y[is_learned])
    return losses, trial.known(found, scores) if len(trial.means) else rows[:0, 0]
