"""Memory aware synapses (Aljundi et al. 2018).

A weight's importance is how much it moves the squared length of the output. It needs no labels.
"""

from torch import Tensor

from camels_train.data import Samples
from camels_train.methods._gradients import sample_gradients
from camels_train.methods._penalty import WeightPenalty


def _squared_length(logits: Tensor, _label: Tensor) -> Tensor:
    return logits.masked_fill(logits.isinf(), 0).square().sum()  # masked classes are no outputs


class MemoryAwareSynapses(WeightPenalty):
    defaults = {"strength": 0.1, "decay": 1.0, "samples": 1000}

    def summed_importance(self, samples: Samples, task: int) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        for gradients in sample_gradients(self.model, samples, task, _squared_length):
            totals = {name: totals.get(name, 0) + g.abs().sum(0) for name, g in gradients.items()}
        return totals


METHOD = MemoryAwareSynapses
