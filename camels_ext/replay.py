"""The losses of one step with replay. `Rehearsal` and the trainer both take theirs from here."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from camels_ext._encoding import embed
from camels_ext.losses import CamelsTerms
from camels_ext.memory import ReplayBatch

__all__ = ["ReplayStep", "evaluating"]


def _needs_training_mode(layer: nn.RNNBase) -> bool:
    """cuDNN has no backward pass in eval mode, so there a recurrent layer just loses dropout."""
    return torch.is_grad_enabled() and not next(layer.parameters()).is_cpu


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for a block, in which gradients still work.

    Afterwards each submodule has its own mode again, as some may have been frozen on purpose.
    """
    training = [part for part in module.modules() if part.training]
    layers = (part for part in training if isinstance(part, nn.RNNBase))
    recurrent = [(layer, layer.dropout) for layer in layers if _needs_training_mode(layer)]
    for part in training:
        part.training = False
    for layer, _ in recurrent:
        layer.training, layer.dropout = True, 0.0
    try:
        yield
    finally:
        for part in training:
            part.training = True
        for layer, dropout in recurrent:
            layer.dropout = dropout


class ReplayStep:
    """Embeds a replayed batch, and gives its task loss and the geometry terms.

    The terms compare like with like. References come from plain inputs in eval mode, so that is
    how the terms see the replayed rows: dropout, BatchNorm and augmentation cannot pass for drift.

    Both methods give a dict. Train on ``"loss"``, together with the new rows' own task loss. The
    other entries are its parts, unweighted and detached: ``"replay"``, and the geometry's terms.

    Args:
        encoder: Maps a batch of inputs to embeddings, one per row.
        task_loss: Maps the replayed rows' embeddings and their batch to a scalar.
        geometry: Is called like ``CamelsLoss(return_terms=True)``. None gives plain replay.

    Example:
        >>> from camels_ext.losses import CamelsLoss
        >>> encoder, x_old = nn.Linear(5, 16), torch.randn(3, 5)
        >>> replay = ReplayBatch(x_old, torch.ones(3), encoder(x_old).detach(), torch.arange(3))
        >>> step = ReplayStep(encoder, lambda z, _: z.mean(), CamelsLoss(return_terms=True))
        >>> z, losses = step.joined(torch.randn(4, 5), replay)
        >>> list(losses)
        ['loss', 'replay', 'manifold', 'orthogonality', 'anchor']
    """

    def __init__(
        self,
        encoder: nn.Module,
        task_loss: Callable[[Tensor, ReplayBatch], Tensor],
        geometry: Callable[[Tensor, Tensor, Tensor, Tensor], CamelsTerms] | None = None,
    ) -> None:
        self._encoder = encoder
        self._task_loss = task_loss
        self._geometry = geometry

    def separate(self, z: Tensor, replay: ReplayBatch) -> dict[str, Tensor]:
        """For a caller that has the new rows' embeddings. The replayed rows pass in eval mode."""
        z_replay = self._embed_as_stored(replay)
        return self._losses(z, replay, z_replay, z_replay)

    def joined(
        self,
        x: Tensor,
        replay: ReplayBatch,
        *,
        augment: Callable[[Tensor], Tensor] | None = None,
        same_in_eval: bool = False,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Passes new and replayed rows as one batch. Gives the new rows' embeddings too.

        Args:
            x: The new inputs, as a tensor.
            replay: The batch from the memory.
            augment: Is applied to the joined inputs.
            same_in_eval: Says that the encoder's mode changes nothing. Without ``augment``, that
                saves the geometry terms a pass of their own.
        """
        inputs = torch.cat([x, replay.x])
        z = embed(self._encoder, inputs if augment is None else augment(inputs))
        z_current, z_replay = z.split([len(x), len(replay.x)])
        is_reusable = self._geometry is None or (same_in_eval and augment is None)
        z_as_stored = z_replay if is_reusable else self._embed_as_stored(replay)
        return z_current, self._losses(z_current, replay, z_replay, z_as_stored)

    def _embed_as_stored(self, replay: ReplayBatch) -> Tensor:
        with evaluating(self._encoder):
            return embed(self._encoder, replay.x)

    def _losses(
        self, z_current: Tensor, replay: ReplayBatch, z_replay: Tensor, z_as_stored: Tensor
    ) -> dict[str, Tensor]:
        replayed = self._task_loss(z_replay, replay)
        if not isinstance(replayed, Tensor) or replayed.ndim != 0:
            got = tuple(replayed.shape) if isinstance(replayed, Tensor) else type(replayed).__name__
            raise TypeError(f"task_loss must return a scalar tensor, got {got}")
        losses = {"loss": replayed, "replay": replayed.detach()}
        if self._geometry is None:
            return losses
        terms = self._geometry(
            z_current.flatten(1), z_as_stored.flatten(1), replay.z_ref, replay.task_ids
        )
        return losses | terms._asdict() | {"loss": replayed + terms.loss}
