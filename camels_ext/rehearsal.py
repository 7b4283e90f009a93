"""CAMELS for any training loop."""

import uuid
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from camels_ext import _batches, _checks, _collecting, _drift, _step
from camels_ext._anchoring import TokenAnchor
from camels_ext._compiling import untraced
from camels_ext._drift import Drift
from camels_ext._encoding import Network
from camels_ext._native import torch_internals
from camels_ext._objective import Objective
from camels_ext._terms import Terms
from camels_ext.memory import ReplayMemory, _rows
from camels_ext.recipes import recipe

__all__ = ["Drift", "Rehearsal"]

_FORMAT_VERSION = 3
_REPLAY_BATCH = recipe("camels").replay_batch
_MARGIN = recipe("camels-plus").margin
# So that a copy in a worker process can send its state back to its original.
_BY_TOKEN: "weakref.WeakValueDictionary[str, Rehearsal]" = weakref.WeakValueDictionary()


class Rehearsal:
    """Owns a replay memory, gives each step's loss, and fills the memory at each task's end.

    Call `observe` in each step, and `end_task` after each task. A loop that runs its own forward
    pass calls `collect` and adds `loss` instead.

    Args:
        encoder: Maps a batch of inputs to embeddings, one per row, or to an output that holds
            them. A dict or tuple of inputs is unpacked if the encoder takes several arguments.
        task_loss: Maps the head's output (without a head, the encoder's) and the targets to a
            scalar. Where the data has no targets, it gets the inputs instead. If it takes a
            third argument, that is each row's task. None only holds the model in place: the
            states of its tokens if it has any, and otherwise its embeddings.
        capacity: The most samples to store.
        method: ``"camels"`` has the paper's two terms. ``"camels-plus"`` has the anchor term and
            stores samples that cover their class; with a head, it also matches stored logits and
            gives old classes a margin. ``"er"`` is plain replay, and ``"derpp"`` is DER++.
        head: Maps the encoder's output to logits. If it takes a second argument, that is each
            row's task.
        augment: Maps a batch of inputs to random views of them. `observe` applies it to new and
            replayed rows, and plain samples are stored.
        embedding: Maps the encoder's output and its inputs to the embeddings, or to tokens of
            shape (n, length, width). By default, beside a task loss, a tensor is taken as it is.
            Of any other output it is the last hidden state, or else the first tensor, averaged
            over ``x["attention_mask"]`` if there is one.
        balance: What gets equal room: ``"class"`` (integer targets of shape (n,), and the tasks
            of each), ``"task-class"`` (tasks, and the classes of each), ``"task"`` (where the
            targets are no classes), or a function from x and y to each row's integer group.
        padding: What fills rows up to one length: a number, or one for each key or index.
            Token ids, and batches that have a mask, are padded without it.
        padding_side: Where the padding goes: ``"right"`` or ``"left"``.
        replay_batch: The samples to replay in each step. By default that is 32, or where only
            tokens are anchored, as many as hold about 128 tokens, from 2 to 32. For the
            orthogonality term, keep it below the embeddings' width.
        lambda_man: A fixed weight for the manifold term. Without this and the next two, `observe`
            sets the weights in each step, in proportion to the task loss.
        lambda_orth: Likewise for the orthogonality term.
        lambda_anchor: Likewise for the anchor term.
        lambda_logits: A fixed weight for matching stored logits. It needs a head.
        margin: Replaces the method's strength of the old-class margin. It needs a head.
        seed: Seeds the memory. By default it is drawn from torch's generator.

    Attributes:
        memory: The :class:`~camels_ext.memory.ReplayMemory`.
        tasks_done: How many tasks have ended.
        terms: The latest step's terms, unweighted and detached, for logging.

    Example:
        >>> encoder, head = nn.Linear(5, 16), nn.Linear(16, 4)
        >>> rehearsal = Rehearsal(encoder, nn.CrossEntropyLoss(), capacity=8, head=head)
        >>> for first in (0, 2):
        ...     rehearsal.observe(torch.randn(20, 5), first + torch.arange(20) % 2).backward()
        ...     rehearsal.end_task()
        >>> rehearsal.memory.contents().y.bincount()
        tensor([2, 2, 2, 2])
    """

    def __init__(
        self,
        encoder: nn.Module,
        task_loss: Callable[..., Tensor] | None,
        capacity: int,
        *,
        method: Literal["camels", "camels-plus", "er", "derpp"] = "camels",
        head: Callable[..., Tensor] | None = None,
        augment: Callable[[Any], Any] | None = None,
        embedding: Callable[[Any, Any], Tensor] | None = None,
        balance: Literal["class", "task-class", "task"] | Callable[[Any, Any], Tensor] = "class",
        padding: float | Mapping[Any, float] | None = None,
        padding_side: Literal["right", "left"] = "right",
        replay_batch: int | None = None,
        lambda_man: float | None = None,
        lambda_orth: float | None = None,
        lambda_anchor: float | None = None,
        lambda_logits: float | None = None,
        margin: float | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder must be a torch.nn.Module, got {type(encoder).__name__}")
        _checks.check_callables(
            task_loss=task_loss, head=head, augment=augment, embedding=embedding
        )
        defaults = recipe(method)
        if task_loss is None and method in ("er", "derpp"):
            raise ValueError(f'method="{method}" replays the task loss, so it needs a task_loss')
        if head is None and (method == "derpp" or lambda_logits or margin):
            raise ValueError("derpp, lambda_logits and margin work on logits, so they need head=")
        if not callable(balance):
            _checks.check_choice("balance", balance, ("class", "task-class", "task"))

        self.memory = ReplayMemory(
            capacity,
            balance="task-class" if balance == "task-class" else "class-task",
            padding=padding,
            padding_side=padding_side,
            seed=seed,
        ).to("cpu")
        self.tasks_done = 0
        self.terms: dict[str, Tensor] = {}
        self._network = Network(encoder, embedding, head, self.memory, task_loss is None)
        self._collector = _collecting.Collector(self.memory, self._network, balance, defaults.cover)
        self._tokens = TokenAnchor(self.memory)
        self._augment = augment
        if replay_batch is not None:
            replay_batch = _checks.check_integer("replay_batch", replay_batch, minimum=1)
        self._replay_batch = replay_batch
        terms = Terms(
            recipe("camels-plus") if task_loss is None else defaults,
            {
                "lambda_man": lambda_man,
                "lambda_orth": lambda_orth,
                "lambda_anchor": lambda_anchor,
                "lambda_logits": 0.0 if head is None else lambda_logits,
            },
        )
        if margin is None:  # with a head for each task, new classes do not compete with old ones
            margin = 0.0 if self._network.head_takes_tasks else defaults.margin
        strength = _checks.check_weight("margin", margin)
        self._objective = Objective(
            self._network,
            task_loss,
            terms,
            self._tokens,
            strength=0.0 if head is None else strength,
            draws=2 if defaults.second_draw else 1,
            skip_unseen=defaults.skip_unseen and self._collector.groups_are_classes,
        )
        self._stored_sizes: Counter[int] | None = None  # of this task, by `store`
        self._token = uuid.uuid4().hex
        _BY_TOKEN[self._token] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._token in _BY_TOKEN:  # a copy beside its original
            self._token = uuid.uuid4().hex
        _BY_TOKEN[self._token] = self

    @property
    def token(self) -> str:
        """A name that this object shares with its copies in worker processes."""
        return self._token

    @staticmethod
    def find(token: str) -> "Rehearsal | None":
        """Returns the one in this process that has that `token`."""
        return _BY_TOKEN.get(token)

    @property
    def encoder(self) -> nn.Module:
        return self._network.encoder

    @encoder.setter
    def encoder(self, encoder: nn.Module) -> None:
        self._network.use(encoder)

    @property
    def task_loss(self) -> Callable[..., Tensor] | None:
        return self._objective.task_loss

    @property
    def head(self) -> Callable[..., Tensor] | None:
        return self._network.head

    @property
    def replay_batch(self) -> int:
        """How many samples a step replays, if the memory has as many."""
        if self._replay_batch is not None:
            return self._replay_batch
        only_anchors_tokens = self.task_loss is None and self._tokens.is_in_use
        return self._tokens.replay_batch if only_anchors_tokens else _REPLAY_BATCH

    @property
    def padding_side(self) -> Literal["right", "left"]:
        """Where padding goes. It can be changed until rows of unequal length have been stored."""
        return "left" if self._network.padding.is_left else "right"

    @padding_side.setter
    def padding_side(self, side: Literal["right", "left"]) -> None:
        is_left = _checks.check_choice("padding_side", side, ("right", "left")) == "left"
        if self.memory.table.ragged and side != self.padding_side:
            raise ValueError(
                f"the stored samples were padded on the {self.padding_side}: make the rehearsal "
                f'with padding_side="{side}"'
            )
        self._network.padding.is_left = is_left

    @property
    def objective(self) -> Objective:
        """The task loss, the terms and the margin, for the integrations."""
        return self._objective

    @property
    def batches_collected(self) -> int:
        """How many batches `observe` and `collect` have offered for the memory."""
        return self._collector.offers

    def observe(self, x: Any, y: Any = None, *, task: int | Tensor | None = None) -> Tensor:
        """The whole loss of a training step. The batch is also collected for the memory.

        New and replayed rows pass through the encoder together, in the mode that it is in. The
        loss is the task loss of each, plus the method's terms. Under ``no_grad`` it is the
        batch's own task loss, and nothing is collected or replayed.

        Args:
            x: Inputs, one per row: a tensor or a list, or any nesting of those.
            y: Their targets, likewise.
            task: The task of all rows, or of each. By default it is `tasks_done`.
        """
        if self._network.reader is not None and not self._objective.terms.uses_new_rows:
            # No term needs the new rows, and dropout would pass for drift.
            if not torch.is_grad_enabled():
                return torch.zeros((), device=self._network.device)
            self.collect(x, y, task=task)
            return self.loss()
        step = self.begin_step(x, y, task)
        return self.step_loss(step, self._network(step.x))

    def collect(self, x: Any, y: Any = None, *, task: int | Tensor | None = None) -> None:
        """Offers a batch for the memory, as `observe` does. It is copied, and not embedded."""
        untraced(self._collect)(x, y, task)

    def loss(self, z: Any = None) -> Tensor:
        """What to add to a loop's own loss, given its embeddings. It is 0 until a task has ended.

        That is the task loss of a replayed batch, plus the method's terms at fixed weights. The
        batch gets a pass of its own, with the encoder in eval mode and no augmentation. Only the
        orthogonality term needs the values of ``z``.
        """
        if z is None and self._objective.terms.uses_new_rows:
            raise TypeError("loss needs the step's embeddings, for the orthogonality term")
        if z is not None:
            _checks.check_embeddings("z", z)
        device = self._network.device if z is None else z.device
        if len(self.memory) == 0:
            return torch.zeros((), device=device, requires_grad=True) if z is None else z[:0].sum()
        step = untraced(self._replay_alone)(device or torch.device("cpu"))
        output = self._network.replay(step.x)
        loss = self.step_loss(step, output, z_new=None if z is None else z.flatten(1))
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if z is not None and is_distributed:
            untraced(torch_internals.expect_gradients)(z, loss)
        return loss

    def _collect(
        self, x: Any, y: Any, task: int | Tensor | None, keep: bool = True
    ) -> tuple[_rows.Samples, Tensor | None]:
        samples = self._collector.read(x, y)
        tasks = _collecting.tasks_of(self.tasks_done if task is None else task, samples)
        if keep:
            self._collector.add(samples, tasks)
        return samples, tasks if self._objective.takes_tasks else None

    def _join(self, x: Any, y: Any, task: int | Tensor | None, is_training: bool) -> _step.Step:
        new, tasks = self._collect(x, y, task, keep=is_training)
        if len(self.memory) == 0 or not is_training:
            return _step.of_new(new, tasks)
        old = _step.draw(self.memory, self.replay_batch, self._objective.draws)
        return _step.joined(new, tasks, old, self.memory)

    def begin_step(self, x: Any, y: Any, task: int | Tensor | None) -> _step.Step:
        """The first half of `observe`: it collects the batch and joins replayed rows to it."""
        is_training = torch.is_grad_enabled()
        step = untraced(self._join)(x, y, task, is_training)
        if self._augment is None or not is_training:
            return step
        # A random view moves the tokens about, so only their mean can be compared.
        beside = {name: part for name, part in step.beside.items() if name != "tokens"}
        return step._replace(x=self._augment(step.x), beside=beside)

    def _replay_alone(self, device: torch.device) -> _step.Step:
        old = _step.draw(self.memory, self.replay_batch, self._objective.draws)
        return _step.of_old(old, device, self._objective.takes_tasks)

    def step_loss(
        self,
        step: _step.Step,
        output: Any,
        *,
        z_new: Tensor | None = None,
        own_loss: Tensor | None = None,
    ) -> Tensor:
        """The second half of `observe`, given the encoder's ``output`` for ``step.x``."""
        loss, self.terms = self._objective(step, output, z_new, own_loss)
        return loss

    def with_margin(self, logits: Tensor, y: Tensor, strength: float = _MARGIN) -> Tensor:
        """Lowers the logits of earlier classes, so that training makes them win by a margin.

        This offsets a classifier's bias toward new classes. Use it inside each cross-entropy that
        you train on, and never for predictions. Logits from ``head`` have their margin already.
        With ``"camels-plus"``, it also leaves out the classes that have not come yet.

        Args:
            logits: Of shape (n, classes).
            y: Their classes, of shape (n,). The margin of a class that returns shrinks as its new
                samples come. Calls under ``no_grad`` do not count.
            strength: The factor in :class:`~camels_ext.margin.OldClassMargin`'s formula.
        """
        if logits.ndim != 2 or y.shape != logits.shape[:1] or y.is_floating_point():
            raise ValueError(
                "with_margin needs logits of shape (n, classes) and integers of shape (n,), got "
                f"{tuple(logits.shape)} and {y.dtype} of shape {tuple(y.shape)}"
            )
        return self._objective.with_margin(logits, y, strength)

    def end_task(
        self,
        data: Dataset[Any] | Iterable[Any] | None = None,
        unpack: Callable[[Any], tuple[Any, Any]] | None = None,
    ) -> None:
        """Stores some of a task's samples with their embeddings. If it fails, nothing changes.

        With several processes, call it on every rank: they all end with the same memory.

        Args:
            data: By default, what `observe` and `collect` were given. Or the task's training data,
                as a Dataset, a DataLoader or any iterable of batches. A batch is ``(x, y, ...)``,
                ``x`` alone, or a dict whose ``"labels"`` or ``"label"`` is y.
            unpack: Turns any other batch of ``data`` into ``(x, y)``, where y may be None.
        """
        if data is None and unpack is not None:
            raise TypeError("unpack is for the batches of data, and no data was given")
        batches: Iterable[tuple[Any, Any]] | None = None
        if data is not None:
            batches = self._as_replayed(map(unpack or _batches.unpack, _batches.batches_of(data)))
        try:
            is_stored = self._store(batches)
        except BaseException as error:
            if isinstance(data, list):
                error.add_note("A list counts as batches. Put a list of samples in a DataLoader.")
            raise
        if data is not None and not is_stored:
            raise ValueError(
                "data held no samples. An iterator that training has used up is empty."
            )
        if self._stored_sizes is None:
            raise ValueError(
                "no samples have been collected in this task: call observe or collect in each "
                "step, with gradients on, or give end_task the task's data"
            )
        self._objective.margin.end_task(self._stored_sizes, self.memory)
        self._collector.end_task()
        self._stored_sizes = None
        self.tasks_done += 1

    def _as_replayed(self, batches: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """Leaves the labels among the inputs too, where the task loss is the model's own."""
        is_own = None
        for x, y in batches:
            if is_own is None:
                is_own = self._objective.is_the_models_own(x, y)
            yield ({**x, "labels": y} if is_own else x), y

    def store(self) -> None:
        """Moves what has been collected into the memory, and lets the task go on.

        This is for a stream with no boundaries, where nothing would be replayed otherwise.
        """
        if self._store(None):
            self._objective.margin.follow(self.memory)

    def _store(self, batches: Iterable[tuple[Any, Any]] | None) -> bool:
        objective = self._objective
        sizes = self._collector.store(
            batches, self.tasks_done, objective.terms.uses_logits, objective.task_loss_of
        )
        if sizes is None:
            return False
        self._stored_sizes = sizes + (self._stored_sizes or Counter())
        self._tokens.follow()
        if count := self._collector.left_out:
            message = f"NaN or infinity for {count} of the samples: they were not stored"
            warnings.warn(message, stacklevel=3)
        return True

    @property
    def is_within_a_task(self) -> bool:
        """Whether samples have been collected since the last `end_task`."""
        return self._collector.pool is not None or self._stored_sizes is not None

    def drift(self) -> Drift:
        """How far the stored samples' embeddings or tokens have moved, over at most 2,048.

        Training holds just these samples in place. To see how others fare, store them in a second
        `Rehearsal` whose loss you never use, and ask that one.
        """
        if len(self.memory) == 0:
            raise ValueError("the memory is empty: drift is measured on what end_task has stored")
        return _drift.of_memory(self.memory, self._network, self._tokens)

    def resize(self, capacity: int) -> None:
        """Sets the memory's capacity. Samples that no longer fit go, and the rest stay balanced."""
        self._collector.resize(capacity)
        self._tokens.follow()
        self._objective.margin.follow(self.memory)

    def to(self, device: torch.device | str) -> Self:
        """Keeps the memory on ``device``. Without this, it stays on the CPU."""
        self.memory.to(device)
        return self

    def state_dict(self) -> dict[str, Any]:
        """The memory and what has been collected. It loads with ``weights_only=True``."""
        return {
            "format_version": _FORMAT_VERSION,
            "tasks_done": self.tasks_done,
            "memory": self.memory.state_dict(),
            "margin": self._objective.margin.state_dict(),
            "collected": self._collector.state_dict(),
            "stored_sizes": None if self._stored_sizes is None else dict(self._stored_sizes),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _checks.check_state(state, _FORMAT_VERSION, "tasks_done", "Rehearsal")
        if state["format_version"] == 1:
            state = {**state, "margin": state, "collected": {}, "stored_sizes": None}
        self.memory.load_state_dict(state["memory"])
        self._tokens.follow()
        self.tasks_done = state["tasks_done"]
        self._objective.margin.load_state_dict(state["margin"], self.memory)
        self._collector.load_state_dict(state["collected"])
        sizes = state["stored_sizes"]
        self._stored_sizes = None if sizes is None else Counter(sizes)
