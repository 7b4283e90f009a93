"""CAMELS: replay that keeps old tasks' pairwise cosines, and steers new data off their span."""

from collections.abc import Callable

import torch
from torch import Tensor

from camels_ext.losses import CamelsLoss, CamelsTerms, subspace_basis
from camels_ext.memory import ReplayBatch
from camels_train.config.settings import GeometrySettings
from camels_train.experiments.methods._gradients import in_float64
from camels_train.experiments.methods.base import Batch, Losses
from camels_train.experiments.methods.er import ExperienceReplay

Geometry = Callable[[Tensor, Tensor, Tensor, Tensor], CamelsTerms]


class Camels(ExperienceReplay):
    class Options(ExperienceReplay.Options, GeometrySettings):
        pass

    def setup(self) -> None:
        super().setup()
        self._geometry = self.geometry()

    def geometry(self) -> Geometry:
        return self.terms(self.options.lambda_man)

    def terms(self, lambda_man: float) -> Geometry:
        return CamelsLoss(
            lambda_man,
            self.options.lambda_orth,
            lambda_anchor=self.options.lambda_anchor,
            reduction=self.options.reduction,
            backend=self.options.backend,
            return_terms=True,
        )

    def with_terms(self, loss: Tensor, z: Tensor, z_replay: Tensor, replay: ReplayBatch) -> Losses:
        terms = self._geometry(z, z_replay, replay.z_ref, replay.task_ids)._asdict()
        if not self.options.lambda_anchor:  # it is not the paper's, so it is logged only if used
            del terms["anchor"]
        return terms | {"loss": loss + terms["loss"]}

    def diagnose(self, batch: Batch) -> dict[str, float]:
        """Shows whether both terms are live: each one reaches just one of the two inputs."""
        if len(self.memory) == 0 or self.options.lambda_anchor:  # that term shares an input
            return {}
        state = self.memory.state_dict(copy=False)
        replay = self.memory.sample(self.options.replay_batch)
        self.memory.load_state_dict(state)  # measuring must not change what training draws
        z_current, z_replay = (self.model.snapshot(x).requires_grad_() for x in (batch.x, replay.x))
        loss = self.geometry()(z_current, z_replay, replay.z_ref, replay.task_ids).loss
        from_orthogonality, from_manifold = torch.autograd.grad(loss, [z_current, z_replay])
        return {
            "basis_rank": subspace_basis(replay.z_ref, backend=self.options.backend).shape[1],
            "manifold_gradient_norm": in_float64(from_manifold).norm().item(),
            "orthogonality_gradient_norm": in_float64(from_orthogonality).norm().item(),
        }
