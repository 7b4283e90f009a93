"""The base of the paper's ablations: CAMELS with another term in place of the manifold term."""

from torch import Tensor

from camels_ext.losses import CamelsTerms
from camels_train.experiments.methods.camels import Camels, Geometry


class CamelsAblation(Camels):
    ignores = ("reduction",)

    def anchoring(self, z: Tensor, z_ref: Tensor, task_ids: Tensor) -> Tensor:
        raise NotImplementedError

    def geometry(self) -> Geometry:
        other_terms = self.terms(lambda_man=0.0)

        def all_terms(z: Tensor, z_replay: Tensor, z_ref: Tensor, task_ids: Tensor) -> CamelsTerms:
            rest = other_terms(z, z_replay, z_ref, task_ids)
            anchoring = self.anchoring(z_replay.float(), z_ref, task_ids)
            loss = self.options.lambda_man * anchoring + rest.loss
            return rest._replace(loss=loss, manifold=anchoring.detach())

        return all_terms
