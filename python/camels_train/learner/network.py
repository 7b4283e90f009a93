"""The learner's modules: an encoder, its closed-form head, and any adapted pair of both."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from camels_ext.adapting import Adapter
from camels_ext.head import RidgeHead
from camels_ext.memory import ReplayMemory
from camels_train import progress, seeding
from camels_train.config.fitting import FitSettings
from camels_train.data import Samples
from camels_train.data.targets import Target
from camels_train.learner.coder import Coder
from camels_train.learner.inputs import Input
from camels_train.learner.inputs.base import ROWS_AT_ONCE

_CHECK_SHARE = 1 / 4  # of the replay memory's size


class Embedded(NamedTuple):
    frozen: Tensor
    adapted: Tensor | None = None

    def rows(self, rows: Tensor) -> "Embedded":
        return Embedded(*(z[rows] for z in self if z is not None))

    @property
    def newest(self) -> Tensor:
        return self.frozen if self.adapted is None else self.adapted


@torch.no_grad()
def in_batches(
    function: Callable[[Tensor], Tensor],
    x: Samples | Tensor,
    batches: Iterable[Tensor],
    step: str = "",
) -> Tensor:
    """``function`` of all rows, on the CPU. ``step`` is shown as progress."""
    result, done = None, 0
    for rows in batches:
        part = function(x[rows]).cpu()
        if result is None:
            result = part.new_empty(len(x), *part.shape[1:])
        result[rows] = part
        done += len(rows)
        if step:
            progress.report(step, done, len(x))
    assert result is not None
    return result


class Network(nn.Module):
    """Maps held inputs to logits or a standardised number. Its heads are on the CPU.

    Attributes:
        encoder: The frozen encoder.
        coder: Brings a table's raw rows to the head.
        head: The `RidgeHead` on its embeddings.
        adapter: With --adapt, a copy of the encoder's tail that learns, with its head and memory.
        checks: With --adapt, held-out samples that are only ever scored.
        mixture: What the logits of the two heads are multiplied by, before they are added.
    """

    def __init__(
        self,
        encoder: Input,
        coder: Coder,
        width: int,
        target: Target,
        settings: FitSettings,
        trained: Sequence[str],
    ) -> None:
        """``trained`` names the encoder's weights that adapt, if any do."""
        super().__init__()

        def memory_seed(capacity: int) -> int:
            return seeding.derive_seed(settings.seed, "memory", capacity)

        self._new_head = partial(
            RidgeHead,
            target=target.kind,
            random_features=settings.random_features,
            normalize=encoder.are_embeddings,
            balance=settings.class_weights != "by-size",
            seed=settings.seed,
        )
        self._class_weights = settings.class_weights
        self.encoder, self.coder = encoder, coder
        self.head = self._new_head(width)
        self.mixture = [1.0, 0.0]
        # The trunk is as much of the encoder as never changes.
        self.trunk, self.tail = encoder.split(trained) if trained else (encoder, nn.Identity())
        self.trained = {name: copy.deepcopy(encoder.get_parameter(name)) for name in trained}
        self.adapter: Adapter | None = None
        self.checks: ReplayMemory | None = None
        if trained:
            capacity, padding = settings.buffer, encoder.padding
            tail, own_head = self._trainable_tail(), self._new_head(width, seed=settings.seed ^ 1)
            self.adapter = Adapter(
                tail, own_head, capacity, padding=padding, seed=memory_seed(capacity)
            )
            capacity = round(_CHECK_SHARE * capacity)
            self.checks = ReplayMemory(
                capacity, balance="class-task", padding=padding, seed=memory_seed(capacity)
            )
        self.eval()

    def _trainable_tail(self) -> nn.Module:
        """A copy of the tail, which has its own trained weights and shares all the others."""
        copies: dict[int, Any] = {id(w): w for w in self.encoder.requires_grad_(False).parameters()}
        for name, weight in self.trained.items():
            copies[id(self.encoder.get_parameter(name))] = weight.requires_grad_()
        return copy.deepcopy(self.tail, copies)

    def _on_device(self, module: nn.Module) -> Callable[[Tensor], Tensor]:
        return lambda x: module(x.to(self.encoder.device))

    @torch.no_grad()
    def through_trunk(self, samples: Samples, cache_mib: int) -> Samples:
        """The trunk runs once, unless what it gives is no embedding yet and exceeds the cache."""
        if isinstance(self.trunk, nn.Identity):
            return samples
        trunk, rows = self._on_device(self.trunk), torch.arange(len(samples))
        if self.adapter and trunk(samples[rows[:1]]).nbytes * len(rows) > cache_mib * 2**20:
            return replace(samples, held=rows, read=lambda some: trunk(samples[some]))
        hidden = in_batches(trunk, samples, self.encoder.batches(samples), "embedding")
        return replace(samples, held=hidden, read=None)

    def embed(self, hidden: Samples) -> Embedded:
        """From what the trunk gave."""
        if self.adapter is None:
            return Embedded(hidden.x)
        tails = self._on_device(self.tail), self._on_device(self.adapter.encoder)
        both = in_batches(
            lambda x: torch.stack([tail(x) for tail in tails], dim=1),
            hidden,
            self.encoder.batches(hidden),
            "embedding",
        )
        return Embedded(both[:, 0], both[:, 1])

    def prepare_for(self, z: Embedded) -> None:
        """Before these rows are learned."""
        self.coder.revise(self.head, z.frozen)
        if self._class_weights == "auto":
            self.head.balance = self.coder.takes_directions

    def mixed(self, z: Embedded, trial: bool = False) -> Tensor:
        """The outputs for one batch. With ``trial``, the heads have not seen held-out rows."""
        outputs: Tensor = self.head(self.coder.for_head(z.frozen), trial=trial)
        if self.adapter is None or not self.mixture[1]:
            return outputs
        adapted: Tensor = self.mixture[1] * self.adapter.head(z.adapted, trial=trial)
        return adapted + self.mixture[0] * outputs if self.mixture[0] else adapted

    def outputs(self, z: Embedded, trial: bool = False, step: str = "") -> Tensor:
        """As `mixed`, for any number of rows."""
        rows = torch.arange(len(z.frozen))
        batches = rows.split(ROWS_AT_ONCE)
        return in_batches(lambda some: self.mixed(z.rows(some), trial), rows, batches, step)

    def embeddings(self, z: Embedded) -> Tensor:
        """What the user is given, for any number of rows."""
        batches = torch.arange(len(z.frozen)).split(ROWS_AT_ONCE)
        return in_batches(self.coder.embedding, z.newest, batches)

    def embed_batch(self, x: Tensor) -> Embedded:
        hidden = self.trunk(x.to(self.encoder.device))
        adapted = self.adapter.encoder(hidden).cpu() if self.adapter else None
        return Embedded(self.tail(hidden).cpu(), adapted)

    def forward(self, x: Tensor) -> Tensor:
        return self.mixed(self.embed_batch(x))

    def _heads(self) -> dict[str, RidgeHead]:
        return {"head": self.head} | ({"adapted_head": self.adapter.head} if self.adapter else {})

    def _memories(self) -> dict[str, ReplayMemory]:
        if self.adapter is None or self.checks is None:
            return {}
        return {"replay": self.adapter.memory, "check": self.checks}

    def stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What it needs in order to predict, and what else it needs in order to learn on."""
        model: dict[str, Any] = {"width": self.head.in_features, "mixture": self.mixture}
        model["trained"] = {name: weight.detach().cpu() for name, weight in self.trained.items()}
        sums = {}
        for name, head in self._heads().items():
            state = head.state_dict()
            sums[name] = {key: value for key, value in state.items() if key.startswith("sums.")}
            model[name] = {key: value for key, value in state.items() if key not in sums[name]}
        memories = {name: each.state_dict(copy=False) for name, each in self._memories().items()}
        model["coder"], summary = self.coder.stored()
        return model, {"heads": sums, "memories": memories, "coder": summary}

    @torch.no_grad()
    def restore(self, model: Mapping[str, Any], sums: Mapping[str, Any] | None) -> None:
        self.mixture = list(model["mixture"])
        self.coder.restore(model["coder"], sums and sums["coder"])
        if self.head.in_features != model["width"]:
            self.head = self._new_head(model["width"])
        for name, weight in self.trained.items():
            weight.copy_(model["trained"][name])
        for name, head in self._heads().items():
            head.load_state_dict(model[name] | (sums["heads"][name] if sums else {}))
        if sums:
            for name, memory in self._memories().items():
                memory.load_state_dict(sums["memories"][name])
