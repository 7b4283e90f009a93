"""The weighted terms that `Rehearsal` adds to the task loss."""

from dataclasses import replace

from torch import Tensor

from camels_ext import _checks, replay
from camels_ext.losses import CamelsLoss
from camels_ext.recipes import Recipe


class Terms:
    """A weight that the user gave is fixed. The recipe's follow the task loss, if there is one."""

    def __init__(self, recipe: Recipe, given: dict[str, float | None]) -> None:
        fixed = {
            k: _checks.check_weight(k, value) for k, value in given.items() if value is not None
        }
        self._recipe = recipe = replace(recipe, **fixed)  # type: ignore[arg-type]
        self._is_geometry_fixed = bool(fixed.keys() - {"lambda_logits"})
        self._logit_share = 0.0 if "lambda_logits" in fixed else recipe.logit_share
        self.uses_logits = recipe.lambda_logits > 0
        self.uses_new_rows = recipe.lambda_orth > 0
        self.has_geometry = any((recipe.lambda_man, recipe.lambda_orth, recipe.lambda_anchor))
        self._geometry = CamelsLoss(
            recipe.lambda_man,
            recipe.lambda_orth,
            lambda_anchor=recipe.lambda_anchor,
            return_terms=True,
        )

    def geometry(
        self, z_new: Tensor, z_old: Tensor, z_ref: Tensor, tasks: Tensor, task_loss: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum, and each term for the log."""
        terms = self._geometry.forward(z_new, z_old, z_ref, tasks)._asdict()
        loss: Tensor = terms.pop("loss")
        if task_loss is None or self._is_geometry_fixed:
            return loss, terms
        if share := self._recipe.anchor_share / (self._recipe.lambda_anchor or 1):
            return replay.anchor_weight(terms["anchor"], task_loss, share) * loss, terms
        return task_loss.detach().abs() * loss, terms

    def logits(
        self, logits: Tensor, stored: Tensor, task_loss: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        error = replay.logit_loss(logits, stored)
        weight: Tensor | float = self._recipe.lambda_logits
        if task_loss is not None and self._logit_share:
            weight = replay.logit_weight(error, task_loss, self._logit_share)
        return weight * error, {"logits": error.detach()}
