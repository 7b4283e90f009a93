"""The paper's absolute norm anchoring: CAMELS, with each embedding held to its stored vector."""

from torch import Tensor
from torch.nn import functional as F

from camels_train.experiments.methods._ablation import CamelsAblation


class AbsoluteNormAnchoring(CamelsAblation):
    defaults = {"lambda_man": 10.0}

    def anchoring(self, z: Tensor, z_ref: Tensor, task_ids: Tensor) -> Tensor:
        return (F.normalize(z) - F.normalize(z_ref)).square().sum(dim=1).mean()
