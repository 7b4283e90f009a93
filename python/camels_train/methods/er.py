"""Experience replay: each step also trains on a batch from the memory."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional as F

from camels_ext.losses import CamelsTerms
from camels_ext.memory import ReplayBatch
from camels_ext.replay import ReplayStep
from camels_train.methods._margin import MarginMethod
from camels_train.methods.base import Batch, Losses

Geometry = Callable[[Tensor, Tensor, Tensor, Tensor], CamelsTerms]


class ExperienceReplay(MarginMethod):
    def setup(self) -> None:
        super().setup()
        self.step = ReplayStep(self.model.embed, self.replayed_loss, self.geometry())

    def geometry(self) -> Geometry | None:
        return None

    def losses(self, batch: Batch) -> Losses:
        if len(self.memory) == 0:
            return super().losses(batch)
        z, replayed = self.step.joined(
            batch.x,
            self.memory.sample(self.options.replay_batch),
            augment=self._augmentation,
            same_in_eval=self.model.same_in_eval,
        )
        current = F.cross_entropy(self.current_logits(batch, z), batch.y)
        return {"loss": current + replayed.pop("loss"), "current": current, **replayed}

    def current_logits(self, batch: Batch, z: Tensor) -> Tensor:
        return self.for_training(self.model.logits(z), batch.task)

    def replayed_loss(self, z: Tensor, replay: ReplayBatch) -> Tensor:
        return F.cross_entropy(self.for_training(self.model.logits(z), replay.task_ids), replay.y)
