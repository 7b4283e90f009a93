"""The one training loop, which serves every method."""

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from camels_ext.memory import ReplayMemory
from camels_ext.transfer import to_device
from camels_train import metrics, seeding
from camels_train.config.settings import TrainingSettings
from camels_train.data.samples import Samples, mix_tasks
from camels_train.data.stage_scales import Sizes
from camels_train.distributed import ALONE, Ranks
from camels_train.errors import Diverged, UserError
from camels_train.experiments.engine import evaluation
from camels_train.experiments.engine.shifts import ShiftDetector
from camels_train.experiments.methods.base import Batch, Losses, Method
from camels_train.experiments.methods.memory_method import MemoryMethod
from camels_train.experiments.models.classifier import Classifier
from camels_train.experiments.scenarios import Scenario

# Losses are read back this often, since reading one waits for the device.
_STEPS_PER_LOG = 25

# Takes the task, the share of it that is done, and the recent mean of each loss term.
OnProgress = Callable[[int, float, dict[str, float]], None]


@dataclass
class History:
    """How far training has come, and what it has measured."""

    earlier_tasks: int = 0  # learned in the stages before this one
    epochs_done: int = 0
    steps_done: int = 0
    seconds: float = 0.0
    task_ends: list[int] = field(default_factory=list)  # in steps
    detected_shifts: list[int] = field(default_factory=list)
    accuracy_matrix: list[list[float]] = field(default_factory=list)
    error_matrix: list[list[float]] = field(default_factory=list)  # in its place, for a number
    diagnostics: list[dict[str, float | None]] = field(default_factory=list)
    losses: list[dict[str, float]] = field(default_factory=list)
    expert_embeddings: list[torch.Tensor] = field(default_factory=list)  # of each task's probe

    @property
    def scores(self) -> list[list[float]]:
        return self.error_matrix or self.accuracy_matrix


def _optimizer(settings: TrainingSettings, model: Classifier) -> torch.optim.Optimizer:
    # Where GradScaler skips a step, fused SGD may leave its momentum uninitialised, and on MPS
    # torch 2.11's fused Adam takes the step anyway.
    can_skip = settings.optimizer == "adam" and not model.head.weight.is_mps
    fused = can_skip or settings.precision != "float16"
    shared: dict[str, Any] = {
        "lr": settings.lr,
        "weight_decay": settings.weight_decay,
        "fused": fused,
    }
    if settings.optimizer == "adam":
        return torch.optim.Adam(model.parameters(), **shared)
    return torch.optim.SGD(model.parameters(), momentum=settings.momentum, **shared)


def _diverged(task: int) -> Diverged:
    return Diverged(f"The loss diverged in task {task + 1}. Try a smaller --lr.")


def _plain(number: Any) -> float | None:
    """As results.json can hold it."""
    if type(number) is int:
        return number
    return float(number) if math.isfinite(number) else None


def _check_losses(losses: Any, method: Method) -> None:
    if (
        not isinstance(losses, dict)
        or "loss" not in losses
        or not losses.keys().isdisjoint(("task", "step"))  # which the log has already
        or not all(isinstance(part, torch.Tensor) and part.ndim == 0 for part in losses.values())
    ):
        raise UserError(
            f"{type(method).__name__}.losses must return a dict of scalar tensors, with one named "
            f'"loss" and none named "task" or "step". It gave {losses!r:.200}'
        )


class Trainer:
    def __init__(
        self,
        settings: TrainingSettings,
        scenario: Scenario,
        method: Method,
        by_prototypes: bool = False,
        ranks: Ranks = ALONE,
        sizes: Sizes | None = None,
    ) -> None:
        self.settings = settings
        self.scenario = scenario
        self.method = method
        self.ranks = ranks
        self.model = method.model
        self.device = self.model.device
        self.optimizer = _optimizer(settings, self.model)
        self.scaler = torch.amp.GradScaler(
            self.device.type, enabled=settings.precision == "float16"
        )
        self.history = History()
        self.measure = metrics.ERROR if self.model.is_numeric else metrics.ACCURACY
        inputs, self.detector = self.model.embed.inputs, None
        if settings.stream:
            features = inputs.scaled if inputs.has_categories else None
            self.detector = ShiftDetector(scenario.outputs, settings.staging, features)
        self._by_prototypes = by_prototypes
        self._sizes = sizes
        self._initial = copy.deepcopy(self.model.state_dict()) if method.restarts else None

    @property
    def predictor(self) -> Classifier:
        """The model, unless the method predicts with another."""
        chosen: Classifier = getattr(self.method, self.method._predicts_with)
        return chosen

    @property
    def prototypes_from(self) -> ReplayMemory | None:
        """The memory, where its classes' prototypes stand in for the head."""
        if self._by_prototypes and isinstance(self.method, MemoryMethod):
            return self.method.memory or None
        return None

    def _training_data(self, task: int) -> Samples:
        tasks = self.scenario.tasks
        if self.method.restarts:
            return mix_tasks([seen.train() for seen in tasks[: task + 1]])
        return tasks[task].train()

    def run(self, on_progress: OnProgress, on_epoch_end: Callable[[], None]) -> None:
        """Trains from wherever ``history`` stands to the end of the last task."""
        first_task, first_epoch = divmod(self.history.epochs_done, self.settings.epochs)
        for task in range(first_task, len(self.scenario.tasks)):
            samples = self._training_data(task)
            # The detector and a lazy reader work on the CPU, so their batches are sent one by one.
            if self.detector is None and samples.read is None:
                samples = samples.to(self.device)
            for epoch in range(first_epoch if task == first_task else 0, self.settings.epochs):
                started = time.perf_counter()
                # By the epoch, since a checkpoint keeps only torch's generators.
                seeding.seed_other_libraries(self.settings.seed, "epoch", task, epoch)
                if epoch == 0 and self._initial is not None:
                    self.model.load_state_dict(self._initial)
                    self.optimizer = _optimizer(self.settings, self.model)
                if epoch == 0 and self._sizes is not None:
                    inputs, target = self._sizes
                    self.model.grow_scales(
                        None if inputs is None else inputs[task],
                        0.0 if target is None else float(target[task]),
                    )
                self._train_epoch(samples, task, epoch, on_progress)
                if not torch.stack([w.isfinite().all() for w in self.model.parameters()]).all():
                    raise _diverged(task)
                if epoch == self.settings.epochs - 1:
                    self._end_task(samples, task)
                self.history.epochs_done += 1
                self.history.seconds += time.perf_counter() - started
                on_epoch_end()

    def _train_epoch(
        self, samples: Samples, task: int, epoch: int, on_progress: OnProgress
    ) -> None:
        generator = seeding.generator(self.settings.seed, "order", task, epoch)
        order = to_device(torch.randperm(len(samples), generator=generator), samples.y.device)
        batches = order.split(self.settings.batch_size)
        steps = self.settings.epochs * len(batches)
        recent: list[Losses] = []
        for step, rows in enumerate(batches, start=epoch * len(batches)):
            if self.settings.lr_schedule == "cosine":
                for group in self.optimizer.param_groups:
                    group["lr"] = self.settings.lr * (1 + math.cos(math.pi * step / steps)) / 2
            recent.append(self.step(self._batch(samples.take(rows), task)))
            if len(recent) == _STEPS_PER_LOG or rows is batches[-1]:
                on_progress(task, (step + 1) / steps, self._log(recent, task, step + 1))
                recent.clear()

    def _batch(self, samples: Samples, task: int) -> Batch:
        """In a stream, the method sees the number of shifts detected so far instead of `task`."""
        sent = samples.send(self.device)
        if self.detector is None:
            own = self.history.earlier_tasks + task
            return Batch(sent.x, sent.y, own if sent.tasks is None else sent.tasks)
        shifts = self.history.detected_shifts
        ended = self.detector.observe(samples)
        if ended is not None:
            self.method.end_task(ended.to(self.device), len(shifts))
            shifts.append(self.history.steps_done)
        return Batch(sent.x, sent.y, len(shifts))

    def step(self, batch: Batch) -> Losses:
        losses = self._backward(batch) if self.ranks.size == 1 else self._backward_together(batch)
        self.scaler.unscale_(self.optimizer)
        self.method.adjust_gradients(batch)
        if (
            self.ranks.size > 1
            and type(self.method).adjust_gradients is not Method.adjust_gradients
        ):
            # GPUs may each round it differently.
            self.ranks.copy_from_leader(list(self.model.gradients().values()))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.method.end_step(batch)
        self.history.steps_done += 1
        return losses

    def _backward(self, batch: Batch) -> Losses:
        with self._mixed_precision():
            losses = self.method.losses(batch)
        _check_losses(losses, self.method)
        self.optimizer.zero_grad()
        self.scaler.scale(losses["loss"]).backward()
        return {name: value.detach() for name, value in losses.items()}

    def _backward_together(self, batch: Batch) -> Losses:
        rows, weight = self.ranks.share(len(batch.y))
        task = batch.task if isinstance(batch.task, int) else batch.task[rows]
        # Each rank augments in its own way, and then all must draw alike again.
        self._reseed("rank", self.ranks.rank)
        losses = self._backward(Batch(batch.x[rows], batch.y[rows], task))
        self._reseed("all ranks")
        gradients = self.model.gradients().values()
        statistics = [buffer for buffer in self.model.buffers() if buffer.is_floating_point()]
        self.ranks.average([*gradients, *statistics, *losses.values()], weight)
        return losses

    def _reseed(self, *purpose: str | int) -> None:
        seed = seeding.derive_seed(self.settings.seed, self.history.steps_done, *purpose)
        torch.default_generator.manual_seed(seed)

    def _mixed_precision(self) -> contextlib.AbstractContextManager[object]:
        if self.settings.precision == "float32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, getattr(torch, self.settings.precision))

    def _log(self, recent: list[Losses], task: int, step: int) -> dict[str, float]:
        on_device = [
            torch.stack([losses[name] for losses in recent if name in losses]).mean()
            for name in recent[-1]
        ]
        means = dict(zip(recent[-1], torch.stack(on_device).tolist(), strict=True))
        if not all(map(math.isfinite, means.values())):
            raise _diverged(task)
        self.history.losses.append({"task": task, "step": step, **means})
        return means

    def _end_task(self, samples: Samples, task: int) -> None:
        first = torch.arange(min(len(samples), self.settings.batch_size), device=samples.y.device)
        probe = samples.take(first).to(self.device)
        found = self.method.diagnose(Batch(probe.x, probe.y, task))
        if not isinstance(found, dict):
            raise UserError(f"diagnose must return a dict of numbers, and gave {found!r:.200}")
        self.history.diagnostics.append({name: _plain(value) for name, value in found.items()})
        if self.detector is None:
            self.method.end_task(samples.to(self.device), self.history.earlier_tasks + task)
        elif task == len(self.scenario.tasks) - 1:  # the stream's end is the one boundary known
            staged = self.detector.staged().to(self.device)
            self.method.end_task(staged, len(self.history.detected_shifts))
        scores = evaluation.scores(self.predictor, self.scenario, self.prototypes_from)
        if not all(map(math.isfinite, scores)):
            raise UserError("A test sample is too far from the training data's range to be scored.")
        getattr(self.history, self.measure.matrix).append(scores)
        self.history.task_ends.append(self.history.steps_done)
        test = self.scenario.tasks[task].test
        self.history.expert_embeddings.append(evaluation.embed_probe(self.predictor, test))

    def inherit(self, state: dict[str, Any]) -> None:
        """Starts from the model and the memory of a finished run, which may have fewer classes."""
        self.model.inherit(state["model"])
        if state["sizes"] is None:  # its scales were fitted once and for all
            self._sizes = None
        if self._sizes is None and (divisors := self.model.embed.divisors) is not None:
            self.model.embed.divisors = divisors.nan_to_num(posinf=1)  # no input stays shut off
        self.method.load_state_dict(state["method"])
        self.method.add_outputs(self.scenario.outputs - len(state["model"]["head.weight"]))
        earlier = History(**state["history"])
        own = max(len(earlier.task_ends), len(earlier.detected_shifts) + 1)
        self.history.earlier_tasks = earlier.earlier_tasks + own

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            **({} if self.predictor is self.model else {"predictor": self.predictor.state_dict()}),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "method": self.method.state_dict(),
            "detector": None if self.detector is None else self.detector.state_dict(),
            "sizes": None if self._sizes is None else self._sizes._asdict(),
            "history": dataclasses.asdict(self.history),
            "random": torch.get_rng_state(),
            "device_random": seeding.device_state(self.device),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        # Whether to fuse depends on the device, which may have changed.
        fused = {"fused": self.optimizer.defaults["fused"]}
        groups = [group | fused for group in state["optimizer"]["param_groups"]]
        self.optimizer.load_state_dict(state["optimizer"] | {"param_groups": groups})
        self.scaler.load_state_dict(state["scaler"])
        self.method.load_state_dict(state["method"])
        if self.detector is not None:
            self.detector.load_state_dict(state["detector"])
        self._sizes = None if state["sizes"] is None else Sizes(**state["sizes"])
        self.history = History(**state["history"])
        torch.set_rng_state(state["random"])
        seeding.restore_device_state(self.device, state["device_random"])
