"""CAMELS for any training loop."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from camels_ext import _checks, _coverage, _ranks, _rows
from camels_ext.losses import CamelsLoss
from camels_ext.memory import ReplayBatch, ReplayMemory
from camels_ext.transfer import to_device

__all__ = ["Rehearsal"]

_T = TypeVar("_T")
_FORMAT_VERSION = 1
_SNAPSHOT_BATCH = 128
_LABEL_KEYS = ("labels", "label")
# The weights of the manifold, orthogonality and anchor terms.
_WEIGHTS = {"camels": (2.0, 0.1, 0.0), "camels-plus": (0.0, 0.0, 4.0)}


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
        replay_batch: int = 32,
        lambda_man: float | None = None,
        lambda_orth: float | None = None,
        lambda_anchor: float | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder must be a torch.nn.Module, got {type(encoder).__name__}")
        if not callable(task_loss):
            raise TypeError(f"task_loss must be callable, got {type(task_loss).__name__}")
        _checks.check_choice("method", method, tuple(_WEIGHTS))
        given = zip((lambda_man, lambda_orth, lambda_anchor), _WEIGHTS[method], strict=True)
        man, orth, anchor = (default if weight is None else weight for weight, default in given)
        self.encoder = encoder
        self.memory = ReplayMemory(capacity, seed=seed)
        self.tasks_done = 0
        self.terms: dict[str, Tensor] = {}
        self._task_loss = task_loss
        self._replay_batch = _checks.check_integer("replay_batch", replay_batch, minimum=1)
        self._geometry = CamelsLoss(man, orth, lambda_anchor=anchor, return_terms=True)
        self._cover = method == "camels-plus"
        self._class_sizes: Counter[int] = Counter()
        self._margins: Tensor | None = None  # worked out in each task's first step
        self._is_replaying = False

    def loss(self, z: Tensor) -> Tensor:
        """What to add to a step's own loss, given its embeddings. It is 0 until a task has ended.

        That is the task loss of a replayed batch, plus the weighted geometry terms.
        """
        _check_embeddings("z", z)
        if len(self.memory) == 0:
            return z[:0].sum()
        x, y, z_ref, task_ids = _untraced(self._draw)(z.device)
        with _evaluating(self.encoder, for_backward=True):
            z_replay = self._embed(x)
        self._is_replaying = True
        try:
            replayed = self._task_loss(z_replay, x if isinstance(y, dict) and not y else y)
        finally:
            self._is_replaying = False
        if not isinstance(replayed, Tensor) or replayed.ndim != 0:
            got = tuple(replayed.shape) if isinstance(replayed, Tensor) else type(replayed).__name__
            raise TypeError(f"task_loss must return a scalar tensor, got {got}")
        terms = self._geometry(z.flatten(1), z_replay.flatten(1), z_ref, task_ids)._asdict()
        loss: Tensor = replayed + terms.pop("loss")
        self.terms = {"replay": replayed.detach(), **terms}
        return loss

    def with_margin(self, logits: Tensor, y: Tensor, strength: float = 0.55) -> Tensor:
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
        margins = self._margins
        if margins is None or len(margins) != logits.shape[1]:
            margins = _untraced(self._log_shrinkage)(logits.shape[1])
        if margins.device != logits.device:
            margins = _untraced(to_device)(margins, logits.device)
        self._margins = margins
        if torch.is_grad_enabled() and not self._is_replaying:
            classes = torch.arange(logits.shape[1], device=logits.device)
            self._margins = self._margins * (y[:, None] != classes).all(dim=0)
        return logits - strength * self._margins.to(logits.dtype)

    def _log_shrinkage(self, classes: int) -> Tensor:
        stored = Counter(self.memory._classes.tolist())
        ratios = (self._class_sizes[label] / max(stored[label], 1) for label in range(classes))
        return torch.tensor([math.log(max(ratio, 1)) for ratio in ratios])

    def _draw(self, device: torch.device) -> ReplayBatch:
        # Every rank makes every rank's draw, so that one saved state restores them all.
        rank, ranks = _ranks.position()
        slots = [self.memory._draw_slots(self._replay_batch) for _ in range(ranks)][rank]
        return ReplayBatch(*(_rows.send(part, device) for part in self.memory._gather(slots)))

    def _embed(self, x: _rows.Rows) -> Tensor:
        # The wrapper's forward talks to the other ranks. Its hooks still see these gradients.
        encoder = getattr(self.encoder, "_orig_mod", self.encoder)
        wrapped = isinstance(encoder, nn.parallel.DistributedDataParallel)
        z: Tensor = (encoder.get_submodule("module") if wrapped else self.encoder)(x)
        _check_embeddings("the encoder's output", z)
        return z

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
        self._margins = None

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
        self._class_sizes += sum((sizes for _, sizes in offers), Counter())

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
        with _evaluating(self.encoder, for_backward=False):
            parts = [
                self._embed(_rows.to(_rows.select(x, rows), device)).flatten(1)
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
            "format_version": _FORMAT_VERSION,
            "tasks_done": self.tasks_done,
            "class_sizes": dict(self._class_sizes),
            "margins": [] if self._margins is None else self._margins.tolist(),
            "memory": self.memory.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _checks.check_state(state, _FORMAT_VERSION, "tasks_done", "Rehearsal")
        self.memory.load_state_dict(state["memory"])
        self.tasks_done = state["tasks_done"]
        self._class_sizes = Counter(state["class_sizes"])
        self._margins = torch.tensor(state["margins"]) if state["margins"] else None


def _untraced(function: Callable[..., _T]) -> Callable[..., _T]:
    # As a decorator, torch.compiler.disable would make every import load the compiler.
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _check_embeddings(name: str, z: Tensor) -> None:
    if not isinstance(z, Tensor):
        raise TypeError(f"{name} must be a tensor of embeddings, got {type(z).__name__}")
    if z.ndim < 2:
        raise ValueError(f"{name} must have the shape (n, D, ...), got {tuple(z.shape)}")


def _no_reference(x: _rows.Rows) -> Tensor:
    return torch.empty(_rows.count("x", x), 0)


@contextlib.contextmanager
def _evaluating(encoder: nn.Module, for_backward: bool) -> Iterator[None]:
    """Restores each module's own mode, as some may have been frozen on purpose."""
    # cuDNN has no backward pass for a recurrent layer in eval mode.
    exempt = nn.RNNBase if for_backward else ()
    changed = [m for m in encoder.modules() if m.training and not isinstance(m, exempt)]
    for module in changed:
        module.training = False
    try:
        yield
    finally:
        for module in changed:
            module.training = True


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
