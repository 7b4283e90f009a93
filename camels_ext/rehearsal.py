"""CAMELS for any training loop."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from camels_ext import _checks, _ranks
from camels_ext._compiling import untraced
from camels_ext._encoding import embed
from camels_ext.losses import CamelsLoss
from camels_ext.margin import OldClassMargin
from camels_ext.memory import ReplayBatch, ReplayMemory, _coverage, _rows
from camels_ext.recipes import recipe
from camels_ext.replay import ReplayStep, evaluating

__all__ = ["Rehearsal"]

_FORMAT_VERSION = 1
_SNAPSHOT_BATCH = 128
_LABEL_KEYS = ("labels", "label")
_REPLAY_BATCH = recipe("camels").replay_batch
_MARGIN = recipe("camels-plus").margin


class Rehearsal:
    """Owns a replay memory, adds its losses to each step, and fills it at each task's end.

    Replayed samples pass through the encoder in eval mode, as they did when they were stored, so
    dropout and BatchNorm cannot pass for drift.

    Args:
        encoder: Maps a batch of inputs (a tensor, or a dict of tensors) to embeddings, one per row.
        task_loss: Maps embeddings and their targets to a scalar, through your head. Where the data
            has no targets, it gets the inputs instead.
        capacity: The most samples to store.
        method: ``"camels"`` has the paper's two terms, and stores random samples.
            ``"camels-plus"`` has the anchor term, and stores samples that cover their class.
        replay_batch: The samples to replay in each step. For the orthogonality term, keep it
            below the embeddings' width.
        lambda_man: Replaces the method's weight for the manifold term.
        lambda_orth: Likewise for the orthogonality term.
        lambda_anchor: Likewise for the anchor term.
        seed: Seeds the memory. By default it is drawn from torch's generator.

    Attributes:
        memory: The :class:`~camels_ext.memory.ReplayMemory`.
        tasks_done: How many tasks have ended.
        terms: The latest step's terms, unweighted and detached, for logging.

    Example:
        >>> encoder, head = nn.Linear(5, 16), nn.Linear(16, 1)
        >>> rehearsal = Rehearsal(encoder, lambda z, y: (head(z) - y).square().mean(), capacity=8)
        >>> rehearsal.end_task([(torch.randn(20, 5), torch.randn(20, 1))])
        >>> rehearsal.loss(encoder(torch.randn(4, 5))).backward()
        >>> len(rehearsal.memory), rehearsal.tasks_done
        (8, 1)
    """

    def __init__(
        self,
        encoder: nn.Module,
        task_loss: Callable[[Tensor, Any], Tensor],
        capacity: int,
        *,
        method: Literal["camels", "camels-plus"] = "camels",
        replay_batch: int = _REPLAY_BATCH,
        lambda_man: float | None = None,
        lambda_orth: float | None = None,
        lambda_anchor: float | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder must be a torch.nn.Module, got {type(encoder).__name__}")
        if not callable(task_loss):
            raise TypeError(f"task_loss must be callable, got {type(task_loss).__name__}")
        defaults = recipe(method)
        self.encoder = encoder
        self.memory = ReplayMemory(capacity, seed=seed)
        self.tasks_done = 0
        self.terms: dict[str, Tensor] = {}
        self._task_loss = task_loss
        self._replay_batch = _checks.check_integer("replay_batch", replay_batch, minimum=1)
        self._geometry = CamelsLoss(
            defaults.lambda_man if lambda_man is None else lambda_man,
            defaults.lambda_orth if lambda_orth is None else lambda_orth,
            lambda_anchor=defaults.lambda_anchor if lambda_anchor is None else lambda_anchor,
            return_terms=True,
        )
        self._cover = defaults.cover
        self._margin = OldClassMargin()
        self._is_replaying = False

    def loss(self, z: Tensor) -> Tensor:
        """What to add to a step's own loss, given its embeddings. It is 0 until a task has ended.

        That is the task loss of a replayed batch, plus the weighted geometry terms.
        """
        _checks.check_embeddings("z", z)
        if len(self.memory) == 0:
            return z[:0].sum()
        step = ReplayStep(self.encoder, self._replayed_task_loss, self._geometry)
        losses = step.separate(z, untraced(self._draw)(z.device))
        loss = losses.pop("loss")
        self.terms = losses
        return loss

    def _replayed_task_loss(self, z: Tensor, replay: ReplayBatch) -> Tensor:
        has_no_targets = isinstance(replay.y, dict) and not replay.y
        self._is_replaying = True
        try:
            return self._task_loss(z, replay.x if has_no_targets else replay.y)
        finally:
            self._is_replaying = False

    def with_margin(self, logits: Tensor, y: Tensor, strength: float = _MARGIN) -> Tensor:
        """Lowers the logits of earlier classes, so that training makes them win by a margin.

        This offsets a classifier's bias toward new classes. Use it inside the cross-entropy of
        the step and of ``task_loss``, and never for predictions.

        Args:
            logits: Of shape (n, classes).
            y: Their classes, of shape (n,). Once a training step has seen a class, it has no
                margin until the task ends. Calls under ``no_grad`` do not count.
            strength: A class's margin is this times log(its samples / those stored).
        """
        if logits.ndim != 2 or y.shape != logits.shape[:1] or y.is_floating_point():
            raise ValueError(
                "with_margin needs logits of shape (n, classes) and integers of shape (n,), got "
                f"{tuple(logits.shape)} and {y.dtype} of shape {tuple(y.shape)}"
            )
        if torch.is_grad_enabled() and not self._is_replaying:
            self._margin.release(y)
        return self._margin.lower(logits, strength).to(logits.dtype)

    def _draw(self, device: torch.device) -> ReplayBatch:
        # Every rank makes every rank's draw, so that one saved state restores them all.
        rank, ranks = _ranks.position()
        slots = [self.memory._draw_slots(self._replay_batch) for _ in range(ranks)][rank]
        return ReplayBatch(*(_rows.send(part, device) for part in self.memory._gather(slots)))

    def end_task(
        self,
        data: Dataset[Any] | Iterable[Any],
        unpack: Callable[[Any], tuple[Any, Any]] | None = None,
    ) -> None:
        """Stores some of a task's samples with their embeddings. If it fails, nothing changes.

        With several processes, call it on every rank: they all end with the same memory.

        Args:
            data: The task's training data, as a Dataset, a DataLoader or any iterable of batches.
                A batch is ``(x, y, ...)``, ``x`` alone, or a dict whose ``"labels"`` or
                ``"label"`` is y. Integer targets of shape (n,) are classes, which get equal room.
            unpack: Turns any other batch into ``(x, y)``, where y may be None.
        """
        before = self.memory.state_dict()
        try:
            self._store(data, unpack or _unpack)
        except BaseException as error:
            if isinstance(data, list):
                error.add_note("A list counts as batches. Put a list of samples in a DataLoader.")
            self.memory.load_state_dict(before)
            raise
        self.tasks_done += 1

    def _store(self, data: Any, unpack: Callable[[Any], tuple[Any, Any]]) -> None:
        offers = _ranks.gather(lambda: self._choose_candidates(_batches(data), unpack))
        parts = _ranks.without_repeats([part for own, _ in offers for part in own])
        if not parts:
            raise ValueError(
                "data held no samples. An iterator that training has used up is empty."
            )

        # Rank 0 decides for all, as BatchNorm's statistics differ between the ranks.
        def add_on_rank_0() -> dict[str, Any] | None:
            if _ranks.position()[0] != 0:
                return None
            for x, y in parts:
                self.memory.add(x, y, self._snapshot, self.tasks_done, cover=self._cover)
            state = self.memory.state_dict()
            return state | {"stored": _rows.to(state["stored"], "cpu")}

        self.memory.load_state_dict(_ranks.gather(add_on_rank_0)[0] or {})
        self._margin.end_task(sum((sizes for _, sizes in offers), Counter()), self.memory)

    def _choose_candidates(
        self, batches: Iterable[Any], unpack: Callable[[Any], tuple[Any, Any]]
    ) -> tuple[list[tuple[Any, Any]], Counter[int]]:
        """A balanced subset on the CPU, so that the encoder runs on few and ranks exchange few."""
        room = self.memory.capacity * (_coverage.POOL_FACTOR if self._cover else 1)
        candidates = ReplayMemory(max(room, 1), seed=self.memory._draw_seed()).to("cpu")
        sizes: Counter[int] = Counter()
        for batch in batches:
            x, y = unpack(batch)
            candidates.add(x, {} if y is None else y, _no_reference, self.tasks_done)
            sizes.update(_rows.classes(y, _rows.count("x", x)).tolist())
        return [candidates.contents()[:2]] if len(candidates) else [], sizes

    def _snapshot(self, x: _rows.Rows) -> Tensor:
        weights = itertools.chain(self.encoder.parameters(), self.encoder.buffers())
        device = next((weight.device for weight in weights), None)
        with evaluating(self.encoder):
            parts = [
                embed(self.encoder, _rows.to(_rows.select(x, rows), device)).flatten(1)
                for rows in torch.arange(_rows.count("x", x)).split(_SNAPSHOT_BATCH)
            ]
        z = torch.cat(parts)
        if not z.isfinite().all():
            raise ValueError("the encoder gave NaN or infinity, so the task was not stored")
        return z

    def to(self, device: torch.device | str) -> Self:
        """Keeps the memory on ``device``. Without this, it stays on the CPU."""
        self.memory.to(device)
        return self

    def state_dict(self) -> dict[str, Any]:
        """The memory and the task count, but not the encoder. It loads with ``weights_only``."""
        return {
            **self._margin.state_dict(),
            "format_version": _FORMAT_VERSION,
            "tasks_done": self.tasks_done,
            "memory": self.memory.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _checks.check_state(state, _FORMAT_VERSION, "tasks_done", "Rehearsal")
        self.memory.load_state_dict(state["memory"])
        self.tasks_done = state["tasks_done"]
        self._margin.load_state_dict(state, self.memory)


def _no_reference(x: _rows.Rows) -> Tensor:
    return torch.empty(_rows.count("x", x), 0)


def _batches(data: Any) -> Iterable[Any]:
    if isinstance(data, Tensor | Mapping):
        raise TypeError("data must be a Dataset or an iterable of batches, such as [(x, y)]")
    is_indexed = hasattr(data, "__getitem__") and not isinstance(data, list | tuple | DataLoader)
    if is_indexed or isinstance(data, IterableDataset):
        # With a generator of its own, the loader leaves torch's global one as it was.
        return DataLoader(data, batch_size=_SNAPSHOT_BATCH, generator=torch.Generator())
    if isinstance(data, tuple) and len(data) == 2 and all(isinstance(t, Tensor) for t in data):
        raise TypeError("data must be a Dataset or an iterable of batches: pass [(x, y)]")
    batches: Iterable[Any] = data
    return batches


def _unpack(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple):
        return batch[0], batch[1] if len(batch) > 1 else None
    if not isinstance(batch, Mapping):
        return batch, None
    label = next((key for key in _LABEL_KEYS if key in batch), None)
    return {key: part for key, part in batch.items() if key != label}, batch.get(label)
