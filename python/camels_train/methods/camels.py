"""CAMELS: replay that keeps old tasks' pairwise cosines, and steers new data off their span."""

from typing import Any

import torch
from torch import Tensor

from camels_ext.losses import CamelsTerms, camels_loss, subspace_basis
from camels_ext.memory import ReplayBatch
from camels_train.devices import in_float64
from camels_train.methods._base import Batch, Losses
from camels_train.methods.er import ExperienceReplay


class Camels(ExperienceReplay):
    def geometry(self, z_current: Tensor, z_replay: Tensor, replay: ReplayBatch) -> CamelsTerms:
        names = "lambda_man", "lambda_orth", "lambda_anchor", "reduction", "backend"
        options: dict[str, Any] = {name: getattr(self.config, name) for name in names}
        return camels_loss(
            z_current, z_replay, replay.z_ref, replay.task_ids, return_terms=True, **options
        )

    def replay_losses(
        self, batch: Batch, z_current: Tensor, replay: ReplayBatch, z_replay: Tensor
    ) -> Losses:
        losses = super().replay_losses(batch, z_current, replay, z_replay)
        if self.config.augment != "none" or self.model.has_batch_norm:
            # Like with like: the references came from the plain inputs, in eval mode.
            with self.model.evaluating():
                z_replay = self.model.embed(replay.x)
        terms = self.geometry(z_current, z_replay, replay)
        logged = {"manifold": terms.manifold, "orthogonality": terms.orthogonality}
        if self.config.lambda_anchor:
            logged["anchor"] = terms.anchor
        return losses | {"loss": losses["loss"] + terms.loss, **logged}

    def diagnose(self, batch: Batch) -> dict[str, float]:
        """Shows whether both terms are live: each one reaches just one of the two inputs."""
        if len(self.memory) == 0 or self.config.lambda_anchor:  # that term shares an input
            return {}
        state = self.memory.state_dict()
        replay = self.memory.sample(self.config.replay_batch)
        self.memory.load_state_dict(state)  # measuring must not change what training draws
        z_current, z_replay = (self.model.snapshot(x).requires_grad_() for x in (batch.x, replay.x))
        loss = self.geometry(z_current, z_replay, replay).loss
        from_orthogonality, from_manifold = torch.autograd.grad(loss, [z_current, z_replay])
        backend: Any = self.config.backend
        return {
            "basis_rank": subspace_basis(replay.z_ref, backend=backend).shape[1],
            "manifold_gradient_norm": in_float64(from_manifold).norm().item(),
            "orthogonality_gradient_norm": in_float64(from_orthogonality).norm().item(),
        }


class CamelsAblation(Camels):
    """CAMELS with another term in place of the manifold term."""

    def anchoring(self, z_replay: Tensor, replay: ReplayBatch) -> Tensor:
        raise NotImplementedError

    def geometry(self, z_current: Tensor, z_replay: Tensor, replay: ReplayBatch) -> CamelsTerms:
        weight = self.config.lambda_orth
        backend: Any = self.config.backend
        rest = camels_loss(
            z_current,
            z_replay,
            replay.z_ref,
            lambda_man=0,
            lambda_orth=weight,
            lambda_anchor=self.config.lambda_anchor,
            return_terms=True,
            backend=backend,
        )
        anchoring = self.anchoring(z_replay.float(), replay)
        loss = self.config.lambda_man * anchoring + rest.loss
        return rest._replace(loss=loss, manifold=anchoring.detach())


METHOD = Camels
