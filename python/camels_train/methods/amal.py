"""The paper's absolute metric anchoring: CAMELS, on pairwise distances instead of cosines."""

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.memory import ReplayBatch
from camels_train.methods.camels import CamelsAblation


def _distances(z: Tensor) -> Tensor:
    unit = F.normalize(z)
    if unit.is_mps:  # where cdist has no gradient in torch 2.11
        distances: Tensor = (unit[:, None] - unit).norm(dim=2)
        return distances
    # The form by matrix products loses short distances to cancellation.
    return torch.cdist(unit, unit, compute_mode="donot_use_mm_for_euclid_dist")


class AbsoluteMetricAnchoring(CamelsAblation):
    def anchoring(self, z_replay: Tensor, replay: ReplayBatch) -> Tensor:
        same_task = replay.task_ids[:, None] == replay.task_ids
        return (same_task * (_distances(z_replay) - _distances(replay.z_ref))).square().mean()


METHOD = AbsoluteMetricAnchoring
