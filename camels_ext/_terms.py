"""The weighted terms that `Rehearsal` adds to the task loss."""

from dataclasses import replace

import torch
from torch import Tensor

from camels_ext import _checks, replay
from camels_ext.losses import CamelsLoss
from camels_ext.recipes import Recipe

# The anchor's weight on standardised tokens, where no task loss sets it. A sentence encoder is held
# harder, since its embeddings must go on matching those in an index.
_TOKEN_WEIGHT, _SENTENCE_WEIGHT = 1.0, 8.0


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
        self._is_anchor_fixed = "lambda_anchor" in fixed
        self.uses_manifold = recipe.lambda_man > 0
        self.logits_follow_loss = self._logit_share > 0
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
        return self._following(terms.pop("loss"), terms, task_loss)

    def of_tokens(
        self, terms: dict[str, Tensor], task_loss: Tensor | None, of_sentences: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Like `geometry`, given the terms that were measured on tokens."""
        recipe = self._recipe
        weights = {
            "anchor": recipe.lambda_anchor,
            "manifold": recipe.lambda_man,
            "orthogonality": recipe.lambda_orth,
        }
        if task_loss is None and recipe.lambda_anchor > 0 and not self._is_anchor_fixed:
            weights["anchor"] = _SENTENCE_WEIGHT if of_sentences else _TOKEN_WEIGHT
        loss = torch.stack([weights[name] * term for name, term in terms.items()]).sum()
        return self._following(loss, {k: term.detach() for k, term in terms.items()}, task_loss)

    def _following(
        self, loss: Tensor, terms: dict[str, Tensor], task_loss: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if task_loss is None or self._is_geometry_fixed:
            return loss, terms
        if share := self._recipe.anchor_share / (self._recipe.lambda_anchor or 1):
            return replay.anchor_weight(terms["anchor"], task_loss, share) * loss, terms
        return task_loss.detach().abs() * loss, terms

    def logits(
        self, logits: Tensor, stored: Tensor, task_loss: Tensor | None, unit: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted term, and the term for the log.

        ``unit`` is the size of a classifier's loss beside a mean cross-entropy. A classifier soon
        fits its stored samples, so a share of its loss would vanish just when they need holding.
        """
        error = replay.logit_loss(logits, stored)
        weight: Tensor | float = self._recipe.lambda_logits
        if unit is not None:
            weight = weight * unit
        elif task_loss is not None and self._logit_share:
            weight = replay.logit_weight(error, task_loss, self._logit_share)
        return weight * error, {"logits": error.detach()}
