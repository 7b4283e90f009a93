"""Memory aware synapses (Aljundi et al. 2018).

A weight's importance is how much it moves the squared length of the output. It needs no labels.
"""

from collections.abc import Iterator

from torch import Tensor

from camels_train.data import Samples
from camels_train.experiments.methods._gradients import sample_gradients
from camels_train.experiments.methods._penalty import WeightPenalty


def _squared_length(logits: Tensor, _label: Tensor) -> Tensor:
    return logits.masked_fill(logits.isinf(), 0).square().sum()  # masked classes are no outputs


class MemoryAwareSynapses(WeightPenalty):
    defaults = {"strength": 0.1}

    def importances(self, samples: Samples, task: int) -> Iterator[dict[str, Tensor]]:
        for gradients in sample_gradients(self.model, samples, task, _squared_length):
            yield {name: gradient.abs() for name, gradient in gradients.items()}
