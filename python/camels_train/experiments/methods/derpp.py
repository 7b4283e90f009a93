"""Dark experience replay++ (Buzzega et al. 2020).

The memory holds the logits that each sample had when it was stored. One replayed batch is held to
those, with weight alpha, and a second one to its labels, with weight beta.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from camels_train.config.options import option
from camels_train.experiments.methods._margin import MarginMethod
from camels_train.experiments.methods.base import Batch, Losses
from camels_train.experiments.methods.memory_method import RESERVOIR


class DarkExperienceReplay(MarginMethod):
    class Options(MarginMethod.Options):
        alpha: float = option(0.5, "The weight of matching the stored logits.", at_least=0)
        beta: float = option(0.5, "The weight of the replayed labels.", at_least=0)

    defaults = RESERVOIR

    def reference(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return self.model.logits(self.model.snapshot(x))

    def losses(self, batch: Batch) -> Losses:
        draws = 2 if len(self.memory) > 0 else 0
        replays = [self.memory.sample(self.options.replay_batch) for _ in range(draws)]
        inputs = [batch.x, *(replay.x for replay in replays)]
        z = self.model.embed(self.augment(torch.cat(inputs)))
        logits, *replayed_logits = self.model.logits(z).split([len(x) for x in inputs])
        self.latest_logits = logits.detach()
        current = self.model.loss(self.for_training(logits, batch.task), batch.y)
        if not replays:
            return {"loss": current, "current": current}
        dark, labelled = replays
        matching = self.model.mismatch(replayed_logits[0], dark.z_ref)
        replayed = self.model.loss(
            self.for_training(replayed_logits[1], labelled.task_ids), labelled.y
        )
        loss = current + self.options.alpha * matching + self.options.beta * replayed
        return {"loss": loss, "current": current, "replay": replayed, "logits": matching}

    def _step_reference(self, batch: Batch) -> Tensor | Callable[[Tensor], Tensor]:
        is_whole = len(self.latest_logits) == len(batch.y)  # one rank of several sees just a share
        return self.latest_logits if is_whole else self.reference

    def add_outputs(self, count: int) -> None:
        # Had the new classes been in the head all along, training would have pushed them down.
        state = self.memory.state_dict()
        logits = state["stored"]["z_ref"]
        lowest = logits.amin(dim=1, keepdim=True).expand(-1, count)
        state["stored"]["z_ref"] = torch.cat([logits, lowest], dim=1)
        self.memory.load_state_dict(state)
