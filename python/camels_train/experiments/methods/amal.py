"""The paper's absolute metric anchoring: CAMELS, on pairwise distances instead of cosines."""

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_train.experiments.methods._ablation import CamelsAblation


def _distances(z: Tensor) -> Tensor:
    unit = F.normalize(z)
    if unit.is_mps:  # where cdist has no gradient in torch 2.11
        distances: Tensor = (unit[:, None] - unit).norm(dim=2)
        return distances
    # The form by matrix products loses short distances to cancellation.
    return torch.cdist(unit, unit, compute_mode="donot_use_mm_for_euclid_dist")


class AbsoluteMetricAnchoring(CamelsAblation):
    def anchoring(self, z: Tensor, z_ref: Tensor, task_ids: Tensor) -> Tensor:
        same_task = task_ids[:, None] == task_ids
        return (same_task * (_distances(z) - _distances(z_ref))).square().mean()
