"""The paper's network: an encoder, and a linear head on its unit embeddings."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_train.config import Config
from camels_train.data import Dataset
from camels_train.scenarios import Scenario

_EVALUATION_BATCH = 1024


class Classifier(nn.Module):
    allowed_outputs: Tensor | None

    def __init__(self, config: Config, dataset: Dataset, scenario: Scenario) -> None:
        super().__init__()
        self.input_scale = dataset.input_scale
        self.logit_scale = config.logit_scale
        self.encoder = nn.Sequential(
            nn.Flatten(),
            nn.Linear(math.prod(dataset.train.x.shape[1:]), config.hidden_dim),
            nn.ReLU(),
            nn.Linear(config.hidden_dim, config.latent_dim),
        )
        self.head = nn.Linear(config.latent_dim, scenario.outputs, bias=False)
        self.register_buffer("allowed_outputs", scenario.allowed_outputs)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def embed(self, x: Tensor) -> Tensor:
        """Raw embeddings: the head and the losses each normalise them."""
        z: Tensor = self.encoder(x / self.input_scale)
        return z

    def classify(self, z: Tensor, task: Tensor | int) -> Tensor:
        """Logits. ``task`` is read under the task protocol only."""
        logits: Tensor = self.head(F.normalize(z, dim=1))
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        if self.allowed_outputs is None:
            return logits
        return logits.masked_fill(~self.allowed_outputs[task], -math.inf)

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
