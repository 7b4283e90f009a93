"""camels-plus: replay that holds each stored embedding in place.

It stores the samples that cover their class, and makes old classes win by a margin. The paper's two
terms are off, since neither clearly added to that on validation data.

Dropout, BatchNorm and augmentation make embeddings noisy, and a fixed anchor would then spend the
encoder on suppressing that noise. There the anchor is held to a share of the task loss, and the
logits that each sample had when it was stored are matched too.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.memory import ReplayBatch
from camels_ext.recipes import recipe
from camels_ext.replay import anchor_weight, logit_loss, logit_weight
from camels_train.config.options import option
from camels_train.data import Samples
from camels_train.experiments.methods.base import Losses
from camels_train.experiments.methods.camels import Camels

_RECIPE = recipe("camels-plus")


class CamelsPlus(Camels):
    class Options(Camels.Options):
        anchor_share: float = option(
            _RECIPE.anchor_share,
            "In a noisy pass, the anchor term's largest share of the task loss.",
            at_least=0,
        )
        logit_share: float = option(
            _RECIPE.logit_share, "Likewise for matching the stored logits.", at_least=0
        )

    recipe = "camels-plus"
    defaults = {"logit_scale": 8.0, "lr": 6e-4, "lr_schedule": "cosine"}
    saved = ("heads",)

    def setup(self) -> None:
        super().setup()
        # Whether a training pass gives other embeddings than the ones that would be stored.
        self.is_noisy = self._augmentation is not None or not self.model.same_in_eval
        # The head's weights and bias at each task's end. With a sample's reference they give its
        # logits of that time. NaN stands for what was not there yet.
        classes, width = self.model.head.weight.shape
        self.heads = torch.empty(0, classes, width + 1, device=self.model.device)

    def with_terms(self, loss: Tensor, z: Tensor, z_replay: Tensor, replay: ReplayBatch) -> Losses:
        losses = super().with_terms(loss, z, z_replay, replay)
        if not self.is_noisy:
            return losses
        if fixed := self.options.lambda_anchor:
            weight = anchor_weight(losses["anchor"], loss, self.options.anchor_share)
            losses["loss"] = loss + (weight / fixed).clamp(max=1) * (losses["loss"] - loss)
        if self.options.logit_share and len(self.heads) > 0:
            error = logit_loss(self.model.logits(z_replay), self._stored_logits(replay))
            weight = logit_weight(error, loss, self.options.logit_share)
            losses |= {"loss": losses["loss"] + weight * error, "logits": error}
        return losses

    def _stored_logits(self, replay: ReplayBatch) -> Tensor:
        z = self.model.for_head(replay.z_ref)
        heads = self.heads[replay.task_ids.clamp(max=len(self.heads) - 1)]
        logits = (heads * F.pad(z, (0, 1), value=1.0)[:, None]).sum(dim=2) * self.model.logit_scale
        return logits.masked_fill(replay.task_ids[:, None] >= len(self.heads), math.nan)

    def end_task(self, samples: Samples, task: int) -> None:
        super().end_task(samples, task)
        if self.is_noisy:
            weight, bias = self.model.head.weight, self.model.head.bias
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            earlier = F.pad(self.heads, (0, 0, 0, 0, 0, task - len(self.heads)), value=math.nan)
            own = torch.cat([weight, bias[:, None]], dim=1).detach() * self.model.unit
            self.heads = torch.cat([earlier, own[None]])

    def add_outputs(self, count: int) -> None:
        missing = self.model.head.out_features - self.heads.shape[1]
        self.heads = F.pad(self.heads, (0, 0, 0, missing), value=math.nan)
