"""The learner's modules: an encoder, its closed-form head, and any adapted pair of both."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from camels_train.data.targets import Tags, Target
from camels_train.learner.coder import Coder
from camels_train.learner.inputs import Input
from camels_train.learner.inputs.base import ROWS_AT_ONCE, encoded, in_batches
from camels_train.learner.ledger import Entries

_CHECK_SHARE = 1 / 4  # of the replay memory's size
_VALUES_AT_ONCE = 2**21
_RANDOM_MATRICES = ("features.projection", "features.narrowing")  # of a head's state

_REPLACED = ("adapter", "checks", "trained", "mixture", "trunk", "tail")  # by a change, as wholes


class Embedded(NamedTuple):
    """A batch."""

    frozen: Tensor
    adapted: Tensor | None = None

    @property
    def newest(self) -> Tensor:
        return self.frozen if self.adapted is None else self.adapted


class AllEmbedded(NamedTuple):
    """Any number of rows. The frozen encoder's may be in a file."""

    frozen: Samples
    adapted: Tensor | None = None

    def rows(self, rows: Tensor) -> Embedded:
        return Embedded(self.frozen[rows], None if self.adapted is None else self.adapted[rows])

    def batches(self) -> Iterator[Embedded]:
        return map(self.rows, torch.arange(len(self.frozen)).split(ROWS_AT_ONCE))

    def blocks(self) -> Iterator[Tensor]:
        """Of the frozen encoder's, as large as memory easily holds."""
        return (each.x for each in self.frozen.chunks(_VALUES_AT_ONCE))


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

        self._seed = settings.seed
        self._new_head = partial(
            RidgeHead,
            target=target.kind,
            parts=coder.parts(width),
            random_features=settings.random_features,
            normalize=encoder.are_embeddings,
            balance=settings.class_weights != "by-size",
            drifts=settings.half_life > 0,
            distributed=False,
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
                tail, own_head, capacity, padding=padding, seed=self._memory_seed(capacity)
            )
            self.checks = self._new_memory(round(_CHECK_SHARE * capacity))
        self.eval()

    def _memory_seed(self, capacity: int) -> int:
        return seeding.derive_seed(self._seed, "memory", capacity)

    def _new_memory(self, capacity: int) -> ReplayMemory:
        padding, seed = self.encoder.padding, self._memory_seed(capacity)
        return ReplayMemory(capacity, balance="class-task", padding=padding, seed=seed)

    def _trainable_tail(self) -> nn.Module:
        """A copy of the tail, which has its own trained weights and shares all the others."""
        copies: dict[int, Any] = {id(w): w for w in self.encoder.requires_grad_(False).parameters()}
        for name, weight in self.trained.items():
            copies[id(self.encoder.get_parameter(name))] = weight.requires_grad_()
        return copy.deepcopy(self.tail, copies)

    def _on_device(self, module: nn.Module) -> Callable[[Tensor], Tensor]:
        return lambda x: module(x.to(self.encoder.device))

    def through_trunk(self, samples: Samples, cache_mib: int) -> Samples:
        """The trunk runs once. Adapting reads its results often, so it gets the cache's memory."""
        if isinstance(self.trunk, nn.Identity):
            return samples
        most = cache_mib * 2**20 if self.adapter else None
        return encoded(self._on_device(self.trunk), samples, self.encoder.batches(samples), most)

    def embed(self, hidden: Samples) -> AllEmbedded:
        """From what the trunk gave."""
        if self.adapter is None:
            return AllEmbedded(hidden)
        tails = self._on_device(self.tail), self._on_device(self.adapter.encoder)
        both = in_batches(
            lambda x: torch.stack([tail(x) for tail in tails], dim=1),
            hidden,
            self.encoder.batches(hidden),
            "embedding",
        )
        return AllEmbedded(Samples(both[:, 0], hidden.y), both[:, 1])

    def prepare_for(self, blocks: Iterable[Tensor], step: int) -> None:
        """Before these rows are learned."""
        self.coder.revise(self.head, blocks, step)
        if self._class_weights == "auto":
            self.head.balance = self.coder.takes_directions

    def solve(self) -> None:
        # Mixing two heads needs trial solutions that have every row.
        for head in self.heads().values():
            head.solve(quick=self.adapter is None)

    def tuned(self, target: Target) -> Target:
        """With the threshold that the head has chosen, if it needs one."""
        if isinstance(target, Tags):
            return replace(target, threshold=self.head.threshold)
        return target

    def remove(self, z: Tensor, y: Tensor, entries: Entries) -> None:
        """From the frozen head."""
        for rows in torch.arange(len(z)).split(ROWS_AT_ONCE):
            steps, held_out, weights = entries.subset(rows.numpy())
            self.head.remove(
                self.coder.as_learned(z[rows], steps),
                y[rows],
                weights=torch.from_numpy(weights),
                held_out=torch.from_numpy(held_out),
            )
            progress.report("forgetting", int(rows[-1]) + 1, len(z))

    def map_classes(self, places: Sequence[int]) -> None:
        """As `RidgeHead.map_classes`. The stored samples of a class that is dropped go."""
        for head in self.heads().values():
            head.map_classes(places)
        self.relabel_stored(lambda _, y: torch.tensor(places)[y])

    def relabel_stored(self, relabel: Callable[[Tensor, Tensor], Tensor]) -> None:
        """``relabel`` takes held inputs and their classes. It gives -1 for a sample to drop."""
        if self.adapter is None or self.checks is None:
            return
        memories = self.adapter.memory, self.checks
        self.adapter.memory, self.checks = (self._new_memory(each.capacity) for each in memories)
        for old, new in zip(memories, (self.adapter.memory, self.checks), strict=True):
            if len(old):
                x, y, references, tasks = old.contents()
                y = relabel(x, y)
                for task in tasks[y >= 0].unique().tolist():
                    rows = (y >= 0) & (tasks == task)
                    new.add(x[rows], y[rows], references[rows], task)

    def freeze(self) -> None:
        """Drops the adapted encoder, its head and the stored samples."""
        self.adapter, self.checks, self.trained, self.mixture = None, None, {}, [1.0, 0.0]
        self.trunk, self.tail = self.encoder, nn.Identity()

    def mixed(self, z: Embedded, trial: bool = False) -> Tensor:
        """The outputs for one batch. With ``trial``, the heads have not seen held-out rows."""
        return self._with_adapted(self.head(self.coder.for_head(z.frozen), trial=trial), z, trial)

    def answer(self, z: Embedded) -> tuple[Tensor, Tensor | None]:
        """Likewise, with how well the frozen head knows each row."""
        outputs, known = self.head.answer(self.coder.for_head(z.frozen))
        return self._with_adapted(outputs, z, trial=False), known

    def _with_adapted(self, outputs: Tensor, z: Embedded, trial: bool) -> Tensor:
        if self.adapter is None or not self.mixture[1]:
            return outputs
        adapted: Tensor = self.mixture[1] * self.adapter.head(z.adapted, trial=trial)
        return adapted + self.mixture[0] * outputs if self.mixture[0] else adapted

    def answers(self, z: AllEmbedded, step: str) -> tuple[Tensor, Tensor | None]:
        """As `answer`, for any number of rows."""
        rows, known = torch.arange(len(z.frozen)), []

        def outputs(some: Tensor) -> Tensor:
            values, own = self.answer(z.rows(some))
            known.extend([] if own is None else [own])
            return values

        values = in_batches(outputs, rows, rows.split(ROWS_AT_ONCE), step)
        return values, torch.cat(known) if known else None

    def embeddings(self, z: AllEmbedded) -> Tensor:
        """What the user is given, for any number of rows."""
        return torch.cat([self.coder.embedding(each.newest) for each in z.batches()])

    def embed_batch(self, x: Tensor) -> Embedded:
        hidden = self.trunk(x.to(self.encoder.device))
        adapted = self.adapter.encoder(hidden).cpu() if self.adapter else None
        return Embedded(self.tail(hidden).cpu(), adapted)

    def forward(self, x: Tensor) -> Tensor:
        return self.mixed(self.embed_batch(x))

    def heads(self) -> dict[str, RidgeHead]:
        return {"head": self.head} | ({"adapted_head": self.adapter.head} if self.adapter else {})

    def _memories(self) -> dict[str, ReplayMemory]:
        if self.adapter is None or self.checks is None:
            return {}
        return {"replay": self.adapter.memory, "check": self.checks}

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that brings back today's state. The sums are not copied for it."""
        attributes: list[tuple[nn.Module, str, Any]]
        attributes = [(self, name, getattr(self, name)) for name in _REPLACED]
        attributes += [(self, name, copy.copy(getattr(self, name))) for name in ("head", "coder")]
        if adapter := self.adapter:
            attributes += [(adapter, "head", copy.copy(adapter.head))]
            attributes += [(adapter, "memory", adapter.memory)]
        trained = [(weight, weight.detach().clone()) for weight in self.trained.values()]
        memories = [(each, each.state_dict()) for each in self._memories().values()]

        def bring_back() -> None:
            for module, name, value in attributes:
                setattr(module, name, value)
            for weight, before in trained:
                weight.detach().copy_(before)
            for memory, contents in memories:
                memory.load_state_dict(contents)

        return bring_back

    def stored(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """What it predicts with, the large random matrices of that, and what it learns on with."""
        model: dict[str, Any] = {"width": self.head.in_features, "mixture": self.mixture}
        model["trained"] = {name: weight.detach().cpu() for name, weight in self.trained.items()}
        matrices, sums = {}, {}
        for name, head in self.heads().items():
            # A table's penalty may yet fall a long way, and carrying magnifies any rounding.
            state = head.compact_state_dict() if self.coder.takes_directions else head.state_dict()
            model[name] = state
            matrices[name] = {key: state.pop(key) for key in _RANDOM_MATRICES}
            sums[name] = {k: state.pop(k) for k in list(state) if k.startswith(("sums.", "trial."))}
        memories = {name: each.state_dict(copy=False) for name, each in self._memories().items()}
        model["coder"], summary = self.coder.stored()
        return model, matrices, {"heads": sums, "memories": memories, "coder": summary}

    @torch.no_grad()
    def restore(
        self, model: Mapping[str, Any], matrices: Mapping[str, Any], sums: Mapping[str, Any] | None
    ) -> None:
        self.mixture = list(model["mixture"])
        self.coder.restore(model["coder"], sums and sums["coder"])
        for name, weight in self.trained.items():
            weight.copy_(model["trained"][name])
        for name, head in self.heads().items():
            head.load_state_dict(
                model[name] | matrices.get(name, {}) | (sums["heads"][name] if sums else {})
            )
        if sums:
            for name, memory in self._memories().items():
                memory.load_state_dict(sums["memories"][name])
