"""A step's loss, from what the encoder made of its rows."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from camels_ext import _snapshot, _step
from camels_ext._anchoring import TokenAnchor
from camels_ext._encoding import Network, check_width, split_rows, takes_tasks
from camels_ext._step import Step
from camels_ext._terms import Terms
from camels_ext.losses import orthogonality_loss
from camels_ext.margin import OldClassMargin
from camels_ext.memory import _rows
from camels_ext.transfer import to_device


class Objective:
    """The task loss of the new rows and of the replayed ones, plus the weighted terms.

    Args:
        strength: The strength of the margin that the head's logits get.
        draws: How many batches are replayed. The first has the task loss, and the last the logits.
        skip_unseen: Whether the margin also leaves out the classes that have not come yet.
    """

    def __init__(
        self,
        network: Network,
        task_loss: Callable[..., Tensor] | None,
        terms: Terms,
        tokens: TokenAnchor,
        strength: float,
        draws: int,
        skip_unseen: bool = False,
    ) -> None:
        self._network, self.task_loss, self.terms = network, task_loss, terms
        self._tokens = tokens
        self.strength, self.draws = strength, draws
        self.margin = OldClassMargin()
        self._skip_unseen = skip_unseen
        self._loss_takes_tasks = takes_tasks(task_loss, 2)
        self.takes_tasks = self._loss_takes_tasks or network.head_takes_tasks
        self._is_replaying = False

    def __call__(
        self, step: Step, output: Any, z_new: Tensor | None, own_loss: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and each term for the log.

        ``z_new`` and ``own_loss`` are the new rows' embeddings and task loss, where the caller has
        computed those itself.
        """
        needs_predictions = self.task_loss is not None or self.terms.uses_logits
        predictions: Any = self._network.predict(output, step.tasks) if needs_predictions else None
        total, scale, log = own_loss, None, {}
        if self.task_loss is not None:
            losses = self._task_losses(step, predictions, own_loss)
            log = {name: loss.detach() for name, loss in losses.items()}
            first, *others = losses.values()
            total = sum(others, first)
            scale = total if step.new > 0 else None

        weighted = []
        if step.replayed > 0 and self.terms.has_geometry:
            weighted.append(self._geometry(step, output, z_new, scale))
        if self.terms.uses_logits and "logits" in step.beside:
            weighted.append(self._logits(step, predictions, scale))
        for loss, found in weighted:
            total = loss if total is None else total + loss
            log |= found
        return self._network.embed(output, step.x).rows[:0].sum() if total is None else total, log

    def _geometry(
        self, step: Step, output: Any, z_new: Tensor | None, scale: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        embedded = self._network.embed(output, step.x)
        z = embedded.rows
        _rows.check_rows("the embeddings", z, step.new + step.replayed)
        z_own, z_old = z.split([step.new, step.replayed])
        z_ref, tasks = (to_device(step.beside[name], z.device) for name in ("z_ref", "task_ids"))
        check_width("the embeddings", z, z_ref)
        z_new = z_own if z_new is None else z_new
        if "tokens" not in step.beside or embedded.tokens is None:
            return self.terms.geometry(z_new, z_old, z_ref, tasks, scale)
        replayed = embedded.last(step.replayed)
        terms = self._tokens.terms(replayed, step.beside, self.terms.uses_manifold)
        if self.terms.uses_new_rows:
            terms["orthogonality"] = orthogonality_loss(z_new, z_ref)
        return self.terms.of_tokens(terms, scale, embedded.rows_are == "sentences")

    def _logits(
        self, step: Step, predictions: Tensor, scale: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        rows = step.replayed // self.draws
        logits, stored = predictions[-rows:], step.beside["logits"][-rows:]
        if self._network.padding.is_left and logits.ndim > 2:  # sequences line up at their ends
            length = min(logits.shape[1], stored.shape[1])
            logits, stored = logits[:, -length:], stored[:, -length:]
        unit = None
        if scale is not None and self.terms.logits_follow_loss and _classifies(logits, step.y):
            unit = self._unit_of_loss(step, logits)
        return self.terms.logits(logits, to_device(stored, logits.device), scale, unit)

    def _unit_of_loss(self, step: Step, logits: Tensor) -> Tensor:
        """The task loss of a uniform guess on the last rows, over that guess's cross-entropy."""
        rows, classes = logits.shape
        arguments = [torch.zeros_like(logits), step.y[-rows:]]
        if self._loss_takes_tasks and step.tasks is not None:
            arguments.append(step.tasks[-rows:])
        with torch.no_grad():
            return self._scalar(arguments).abs() / math.log(classes)

    def _task_losses(
        self, step: Step, predictions: Any, own_loss: Tensor | None
    ) -> dict[str, Tensor]:
        if self.has_margin(predictions, step.y):
            if step.new > 0 and own_loss is None:
                self.margin.count(step.y[: step.new], predictions.shape[1])
            predictions = self._lowered(predictions, step.y, self.strength)
        arguments = [predictions, step.x if step.y is None else step.y]
        arguments += [step.tasks] if self._loss_takes_tasks else []
        if step.replayed == 0:
            return {"current": self._scalar(arguments) if own_loss is None else own_loss}
        sizes = [step.new, *[step.replayed // self.draws] * self.draws]
        new, old, *_ = zip(*(split_rows(part, sizes) for part in arguments), strict=True)
        losses = {}
        if step.new > 0:
            losses["current"] = self._scalar(new) if own_loss is None else own_loss
        self._is_replaying = True
        try:
            losses["replay"] = self._scalar(old)
        finally:
            self._is_replaying = False
        # A model's own loss is over all the rows, and comes back for both parts.
        is_joined = losses["replay"] is losses.get("current")
        return {"joined": losses["replay"]} if is_joined else losses

    def _scalar(self, arguments: Iterable[Any]) -> Tensor:
        assert self.task_loss is not None
        loss = self.task_loss(*arguments)
        if not isinstance(loss, Tensor) or loss.ndim != 0:
            got = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            advice = ". A model's own loss needs the labels in x." if loss is None else ""
            raise TypeError(f"task_loss must return a scalar tensor, got {got}{advice}")
        return loss

    def task_loss_of(self, samples: _rows.Samples) -> Tensor:
        """The task loss of samples that are about to be stored. Call it without gradients."""
        if self.task_loss is None:
            return torch.zeros(())
        device = self._network.device
        samples = samples.map(lambda part: part.to(device))
        step = _step.of_new(samples, samples.tensor("task_ids") if self.takes_tasks else None)
        predictions = self._network.predict(self._network(step.x, alone=True), step.tasks)
        return self._task_losses(step, predictions, None)["current"]

    def is_the_models_own(self, x: Any, y: Any) -> bool:
        """Whether the task loss reads the model's own, which is missing without labels in x."""
        network = self._network
        if self.task_loss is None or network.head is not None or self.takes_tasks or y is None:
            return False
        if not isinstance(x, Mapping) or "labels" in x or not network.takes("labels"):
            return False
        first = _rows.Samples.of(x, y).slice(0, 2).map(lambda part: part.to(network.device))
        with _snapshot.as_stored(network, first), _snapshot.evaluating_what_is_called():
            output = network(first.x, alone=True)
            try:
                return self.task_loss(output, first.y) is None
            except (KeyError, TypeError):  # as from output["loss"], or 2 * output.loss
                return True

    def has_margin(self, logits: Any, y: Any) -> bool:
        return self.strength > 0 and torch.is_grad_enabled() and _classifies(logits, y)

    def with_margin(self, logits: Tensor, y: Tensor, strength: float) -> Tensor:
        """Lowers logits that come from the caller's own head."""
        if self._is_replaying and self.strength > 0:
            raise ValueError("the head's logits have their margin: leave it out of task_loss")
        if torch.is_grad_enabled() and not self._is_replaying:
            self.margin.count(y, logits.shape[1])
        return self._lowered(logits, y, strength).to(logits.dtype)

    def _lowered(self, logits: Tensor, y: Tensor, strength: float) -> Tensor:
        if self._skip_unseen and strength > 0 and torch.is_grad_enabled():
            return self.margin.lower_and_skip_unseen(logits, y, strength)
        return self.margin.lower(logits, strength)


def _classifies(logits: Any, y: Any) -> bool:
    is_table = isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > 1
    return is_table and _rows.is_classes(y)
