"""CAMELS as an Avalanche plugin."""

import inspect
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from camels_ext._encoding import split_rows
from camels_ext._step import Step
from camels_ext.memory import _rows
from camels_ext.rehearsal import Rehearsal

try:
    from avalanche.core import SupervisedPlugin
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install camels-ext's [avalanche] extra.") from error

__all__ = ["CamelsPlugin"]

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class CamelsPlugin(SupervisedPlugin):  # type: ignore[misc]
    """Replays ``rehearsal``'s samples in every step, and ends a task with each experience.

    ``rehearsal.encoder`` must be a submodule that the strategy's model calls. The replayed rows
    join that call and leave after it, so the rest of the model sees only the strategy's batch.

    The small experiences of an online stream are stored as they end, and make up one task. If the
    stream gives access to task boundaries, a task ends at each.
    """

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self.rehearsal = rehearsal
        self._hooks: list[RemovableHandle] = []
        self._strategy: Any = None
        self._calls = 0
        self._step: Step | None = None
        self._output: Any = None
        self._plain_output: Any = None
        self._pieces_done = 0

    def before_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._unhook()  # in case the last pass raised
        self._strategy, self._calls, self._step, self._output = strategy, 0, None, None
        encoder = self.rehearsal.encoder
        self._hooks = [
            encoder.register_forward_pre_hook(self._join, with_kwargs=True),
            encoder.register_forward_hook(self._part),
        ]

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._strategy = None

    def _labels_for(self, rows: int) -> tuple[Any, Tensor | None] | None:
        """The targets and tasks of this call's rows, unless they have been through the encoder."""
        y, batch = self._strategy.mb_y, self._strategy.mbatch
        tasks = batch[-1] if len(batch) > 2 and _rows.is_classes(batch[-1]) else None
        if rows == len(_rows.Samples.of(y, None)):
            return (y, tasks) if self._calls == 1 else None
        # A multi-task model calls its encoder once for each task in the batch, the lowest first.
        if tasks is not None and self._calls <= len(distinct := tasks.unique()):
            is_own = tasks == distinct[self._calls - 1]
            if is_own.sum() == rows:
                return _rows.apply(lambda part: part[is_own], y), tasks[is_own]
        raise RuntimeError(
            f"the rehearsal's encoder got {rows} rows, which are neither the strategy's batch nor "
            "one task of it, so their targets are unknown"
        )

    def _join(self, encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        self._calls += 1
        named = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
        x: Any
        if named:
            x = dict(zip(inspect.signature(encoder.forward).parameters, args, strict=False)) | named
        else:
            x = args[0] if len(args) == 1 else args
        labels = self._labels_for(len(_rows.Samples.of(x, None)))
        if labels is None:
            return args, kwargs
        y, tasks = labels[0], labels[1] if self.rehearsal.objective.takes_tasks else None
        if self._step is not None:
            self.rehearsal.collect(x, y, task=tasks)
            return args, kwargs
        self._step = self.rehearsal.begin_step(x, y, tasks)
        if named:
            return (), kwargs | self._step.x
        return (self._step.x,) if len(args) == 1 else self._step.x, kwargs

    def _part(self, _encoder: nn.Module, _args: Any, output: Any) -> Any:
        if self._step is None or self._output is not None:
            return output
        self._output = output
        own = split_rows(output, [self._step.new, self._step.replayed])[0]
        return _rows.apply(Tensor.clone, own)  # the model may go on to change it in place

    def after_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._unhook()
        self._plain_output = logits = strategy.mb_output
        if self.rehearsal.objective.has_margin(logits, strategy.mb_y):
            strength = self.rehearsal.objective.strength
            strategy.mb_output = self.rehearsal.with_margin(logits, strategy.mb_y, strength)

    def before_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self._step is None:
            raise RuntimeError("the strategy's model never called the rehearsal's encoder")
        strategy.mb_output = self._plain_output  # the metrics must not see the margin
        strategy.loss = self.rehearsal.step_loss(self._step, self._output, own_loss=strategy.loss)
        self._step = self._output = self._plain_output = None

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        experience = strategy.experience
        if getattr(experience, "access_task_boundaries", False) and experience.is_first_subexp:
            self._end_task()

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        experience = strategy.experience
        if not hasattr(experience, "access_task_boundaries"):
            if not self.rehearsal.is_within_a_task:  # no step was taken, as with train_epochs=0
                self.rehearsal.end_task(experience.dataset.eval())
            self._end_task()
            return
        self._pieces_done += 1
        # Avalanche leaves is_last_subexp unset where the pieces divide an experience evenly.
        if experience.access_task_boundaries and (
            experience.is_last_subexp or self._pieces_done == experience.sub_stream_length
        ):
            self._end_task()
        else:
            self.rehearsal.store()

    def _end_task(self) -> None:
        self._pieces_done = 0
        if self.rehearsal.is_within_a_task:
            self.rehearsal.end_task()
