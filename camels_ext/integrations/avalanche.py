"""CAMELS as an Avalanche plugin."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from camels_ext.rehearsal import Rehearsal

try:
    from avalanche.core import SupervisedPlugin
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install camels-ext's [avalanche] extra.") from error

__all__ = ["CamelsPlugin"]


class CamelsPlugin(SupervisedPlugin):  # type: ignore[misc]
    """Adds ``rehearsal``'s loss to every step, and ends a task with each experience.

    ``rehearsal.encoder`` must be a submodule that the strategy's model calls.
    """

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self.rehearsal = rehearsal
        self._embeddings: list[Tensor] = []
        self._hook: RemovableHandle | None = None

    def before_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.after_forward(strategy)  # in case the last pass raised
        self._embeddings.clear()
        self._hook = self.rehearsal.encoder.register_forward_hook(
            lambda _module, _inputs, z: self._embeddings.append(z)
        )

    def after_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def before_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if not self._embeddings:
            raise RuntimeError("the strategy's model never called the rehearsal's encoder")
        # A multi-task model calls its encoder once for each task in the batch.
        strategy.loss = strategy.loss + self.rehearsal.loss(torch.cat(self._embeddings))
        self._embeddings.clear()

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.rehearsal.end_task(strategy.experience.dataset.eval())
