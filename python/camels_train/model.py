"""The paper's network: an encoder, and a linear head on its unit embeddings."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_train.config import Config
from camels_train.data import InputFormat, Samples
from camels_train.encoders import build_encoder

_EVALUATION_BATCH = 256


class Classifier(nn.Module):
    allowed_outputs: Tensor | None

    def __init__(
        self, config: Config, inputs: InputFormat, outputs: int, allowed: Tensor | None = None
    ) -> None:
        super().__init__()
        self.input_scale = inputs.scale
        self.logit_scale = config.logit_scale
        self.encoder = build_encoder(config, inputs.shape)
        self.on_sphere = config.model != "plain-mlp"
        self.head = nn.Linear(config.latent_dim, outputs, bias=not self.on_sphere)
        self.has_batch_norm = any(isinstance(m, nn.BatchNorm2d) for m in self.modules())
        self.register_buffer("allowed_outputs", allowed)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def embed(self, x: Tensor) -> Tensor:
        """Raw embeddings: the head and the losses each normalise them."""
        z: Tensor = self.encoder(x / self.input_scale)
        return z

    def logits(self, z: Tensor) -> Tensor:
        logits: Tensor = self.head(F.normalize(z, dim=1) if self.on_sphere else z)
        return logits if self.logit_scale == 1 else logits * self.logit_scale

    def restrict(self, scores: Tensor, task: Tensor | int) -> Tensor:
        """Under the task protocol, rules out other tasks' classes. Nothing else reads ``task``."""
        if self.allowed_outputs is None:
            return scores
        return scores.masked_fill(~self.allowed_outputs[task], -math.inf)

    def classify(self, z: Tensor, task: Tensor | int) -> Tensor:
        return self.restrict(self.logits(z), task)

    def forward(self, x: Tensor, task: Tensor | int) -> Tensor:
        return self.classify(self.embed(x), task)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(was_training)

    @torch.no_grad()
    def snapshot(self, x: Tensor) -> Tensor:
        """The embeddings of the frozen model, for any number of inputs."""
        with self.evaluating():
            return torch.cat([self.embed(part) for part in x.split(_EVALUATION_BATCH)])

    def snapshot_of(self, samples: Samples) -> Tensor:
        return torch.cat([self.snapshot(part.x.to(self.device)) for part in samples.chunks()])

    def inherit(self, earlier: dict[str, Tensor]) -> None:
        """Takes the weights of a model with fewer classes. The new classes keep their own."""
        state = self.state_dict()
        for name, value in earlier.items():
            target = state[name][: len(value)] if name.startswith("head.") else state[name]
            target.copy_(value)
