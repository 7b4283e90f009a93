"""The paper's absolute norm anchoring: CAMELS, with each embedding held to its stored vector."""

from torch import Tensor
from torch.nn import functional as F

from camels_ext.memory import ReplayBatch
from camels_train.methods.camels import CamelsAblation


class AbsoluteNormAnchoring(CamelsAblation):
    defaults = {"lambda_man": 10.0}

    def anchoring(self, z_replay: Tensor, replay: ReplayBatch) -> Tensor:
        return (F.normalize(z_replay) - F.normalize(replay.z_ref)).square().sum(dim=1).mean()


METHOD = AbsoluteNormAnchoring
