"""Adding up the rows that the ranks of torch.distributed have each given to their head."""

import torch

from camels_ext import _ranks
from camels_ext.head._features import Features
from camels_ext.head._fitting import Fit
from camels_ext.head._sums import FIELDS, Sums


def shared(own: Sums, fit: Fit, features: Features, device: torch.device) -> Sums | None:
    """The sums of all ranks, or None if none had a row. ``fit`` gets all their held-out rows."""
    checksum = float(features.offsets.double().sum())
    mine = own.cross.shape[2], checksum, fit.tuning.has_lost_rows, fit.waiting
    outputs, checksums, have_lost_rows, waiting = zip(
        *_ranks.gather(lambda: mine, device), strict=True
    )
    if max(checksums) - min(checksums) > 1e-3:
        raise ValueError("the ranks' heads have different random features: give each one seed")
    fit.note_change(has_lost_rows=any(have_lost_rows))
    fit.waiting = None
    for each in filter(None, waiting):
        fit.keep_waiting(features, each.rows.to(device), each.y.to(device))
    if not max(outputs):
        return None
    own.settled().widen(max(outputs))
    return Sums(*(_ranks.summed(getattr(own, name)) for name in FIELDS))
