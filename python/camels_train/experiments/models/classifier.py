"""The paper's network: an encoder, and a linear head on its unit embeddings."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_ext.replay import evaluating
from camels_train.config.settings import ModelSettings
from camels_train.data import InputFormat, Samples
from camels_train.errors import UserError

_EVALUATION_BATCH = 256
_HUBER_WIDTH = 0.1  # in deviations of the target
_LARGEST_INPUT = 64  # in time order, where no scale follows a lone wild value
_MOST_GROWTH = 2  # of an input or a target, before its scale follows


class Embedder(nn.Module):
    """Takes inputs as they are stored, and gives one flat embedding for each."""

    def __init__(self, encoder: nn.Module, inputs: InputFormat) -> None:
        super().__init__()
        self.encoder = encoder
        self.inputs = inputs
        self.divisors: Tensor | None = None  # for data in time order. Infinity shuts an input off.

    def forward(self, x: Tensor) -> Tensor:
        x = self.inputs.scaled(x)
        if self.divisors is not None:
            x = (x / self.divisors.to(x.device)).clamp(-_LARGEST_INPUT, _LARGEST_INPUT)
        is_alone = not torch.compiler.is_exporting() and len(x) == 1
        z: Tensor = self._of_one_sample(x) if is_alone else self.encoder(x)
        return z.flatten(1)

    def _of_one_sample(self, x: Tensor) -> Tensor:
        with contextlib.ExitStack() as stack:
            for layer in self.encoder.modules():
                if hasattr(layer, "running_mean"):  # one sample has no statistics of its own
                    stack.enter_context(evaluating(layer))
            try:
                z: Tensor = self.encoder(x)
            except (ValueError, torch.jit.Error) as error:
                if "more than 1 value per channel" not in str(error):
                    raise
                raise UserError(
                    "A BatchNorm layer without running statistics cannot take a single sample, as "
                    "in a last batch of one or a per-sample gradient. Turn track_running_stats "
                    "on, or use LayerNorm or GroupNorm."
                ) from error
        return z.reshape(1, -1)  # an encoder that ends in squeeze() has lost the batch's axis


class Classifier(nn.Module):
    """Maps inputs to logits, or to one standardised number.

    Attributes:
        encoder: The backbone.
        head: The linear layer on its embeddings.
        same_in_eval: Whether the encoder is known to compute the same in both modes.
        is_numeric: Whether the target is a number, and not a class.
    """

    allowed_outputs: Tensor | None

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        outputs: int,
        inputs: InputFormat,
        settings: ModelSettings,
        allowed_outputs: Tensor | None = None,
        same_in_eval: bool = False,
        convert_head: Callable[[nn.Linear], Any] = lambda head: head,
    ) -> None:
        super().__init__()
        self.logit_scale = settings.logit_scale
        self.same_in_eval = same_in_eval
        self.is_numeric = inputs.target is not None
        self._target_size = 0.0  # for data in time order, once the target has varied
        self.on_sphere = settings.model != "plain-mlp"
        self.encoder = encoder
        self.head: nn.Linear = convert_head(nn.Linear(width, outputs, bias=not self.on_sphere))
        self.register_buffer("allowed_outputs", allowed_outputs)
        # Not registered, or the state dict would hold the encoder twice.
        self.embed: Embedder
        vars(self)["embed"] = Embedder(encoder, inputs)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def unit(self) -> float:
        """What the head's output is multiplied by. It grows with a target in time order."""
        return self._target_size or 1.0

    def grow_scales(self, inputs: Tensor | None, target: float) -> None:
        """Takes the sizes so far, with 0 for what has not varied yet.

        A scale changes only once it is far too small, since each change disturbs what was learned.
        """
        if target > _MOST_GROWTH * self._target_size:
            self._target_size = target
        if inputs is not None:
            inputs, divisors = inputs.to(self.device), self.embed.divisors
            if divisors is None:
                divisors = torch.full_like(inputs, math.inf)
            before = divisors.nan_to_num(posinf=0)
            self.embed.divisors = torch.where(inputs > _MOST_GROWTH * before, inputs, divisors)

    def follow_scales(self, other: "Classifier") -> None:
        self.embed.divisors, self._target_size = other.embed.divisors, other._target_size

    # The scales are saved with the weights. They are no buffers, as most runs have none.
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.embed.divisors is not None:
            destination[prefix + "divisors"] = self.embed.divisors
        if self._target_size:
            destination[prefix + "target_size"] = torch.tensor(self._target_size)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        divisors = state_dict.pop(prefix + "divisors", None)
        self.embed.divisors = None if divisors is None else divisors.to(self.device)
        self._target_size = float(state_dict.pop(prefix + "target_size", 0))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def for_head(self, z: Tensor) -> Tensor:
        return F.normalize(z, dim=1) if self.on_sphere else z

    def logits(self, z: Tensor) -> Tensor:
        logits: Tensor = self.head(self.for_head(z))
        factor = self.logit_scale * self.unit
        return logits if factor == 1 else logits * factor

    def mismatch(self, logits: Tensor, wanted: Tensor) -> Tensor:
        """The mean squared error, which stays in proportion to `loss` as a target grows."""
        return F.mse_loss(logits, wanted) / self.unit**2

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """The cross-entropy, or for a number the smoothed absolute error."""
        if self.is_numeric:
            return F.smooth_l1_loss(
                logits[:, 0].float() / self.unit, y / self.unit, beta=_HUBER_WIDTH
            )
        return F.cross_entropy(logits, y)

    def restrict(self, scores: Tensor, task: Tensor | int | None) -> Tensor:
        """Under the task protocol, rules out other tasks' classes. Nothing else reads ``task``."""
        if self.allowed_outputs is None or task is None:
            return scores
        return scores.masked_fill(~self.allowed_outputs[task], -math.inf)

    def classify(self, z: Tensor, task: Tensor | int | None = None) -> Tensor:
        return self.restrict(self.logits(z), task)

    def forward(self, x: Tensor, task: Tensor | int | None = None) -> Tensor:
        return self.classify(self.embed(x), task)

    @torch.no_grad()
    def snapshot(self, x: Tensor) -> Tensor:
        """Embeddings in eval mode and without gradients, for any number of inputs."""
        with evaluating(self.encoder):
            parts = x.split(_EVALUATION_BATCH)
            first: Tensor = self.embed(parts[0])
            # Results that are kept one by one can stop the batches' memory from being reused.
            z = first.new_empty(len(x), first.shape[1])
            for part, rows in zip(parts, z.split(_EVALUATION_BATCH), strict=True):
                rows.copy_(first if part is parts[0] else self.embed(part))
            return z

    def snapshot_of(self, samples: Samples) -> Tensor:
        return torch.cat([self.snapshot(part.x.to(self.device)) for part in samples.chunks()])

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def gradients(self) -> dict[str, Tensor]:
        """Those of the trainable weights. One that backward did not reach is given zeros."""
        found = {}
        for name, weight in self.trainable().items():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            found[name] = weight.grad
        return found

    def inherit(self, earlier: dict[str, Tensor]) -> None:
        """Takes the weights of a model with fewer classes. The new classes keep their own."""
        head = self.head.state_dict(prefix="head.")
        for name, own in head.items():
            own[: len(earlier[name])] = earlier[name]
        self.load_state_dict(earlier | head)
