"""CAMELS as a PyTorch Lightning callback."""

import io
import multiprocessing
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from camels_ext import _batches
from camels_ext.rehearsal import Rehearsal

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install camels-ext's [lightning] extra.") from error

__all__ = ["CamelsCallback"]


class CamelsCallback(Callback):  # type: ignore[misc]
    """Ends a task with each ``fit``, and keeps ``rehearsal``'s state in the checkpoints.

    The module's ``training_step`` returns ``rehearsal.observe(x, y)``. Or it adds
    ``rehearsal.loss(z)`` to its own loss, and then this collects each batch as the step got it.
    """

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.rehearsal = rehearsal
        self._collected_before = 0
        self._step_collects = False
        self._is_evaluating = False

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._is_evaluating = stage != "fit"

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._is_evaluating = False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step_collects = False
        # A state from the middle of a fit, such as its best epoch's, with which a new fit begins.
        if trainer.ckpt_path is None:
            self._end_task()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._collected_before = self.rehearsal.batches_collected

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        self._step_collects |= self.rehearsal.batches_collected > self._collected_before
        if self._step_collects:
            return
        try:
            for part in _batch_of_each(trainer.train_dataloader, batch):
                self.rehearsal.collect(*_batches.unpack(part))
        except (TypeError, ValueError, LookupError) as error:
            error.add_note("To say what to store, call rehearsal.collect(x, y) in training_step.")
            raise

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # Where the end is known, store now: the last checkpoint is written before on_train_end.
        is_last = trainer.current_epoch + 1 == trainer.max_epochs
        if is_last or trainer.global_step == trainer.max_steps:
            self._end_task()

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not trainer.should_stop or not self.rehearsal.is_within_a_task:
            return
        # The fit is stopping early, so this is its last checkpoint. But a fit that was stopped, as
        # by max_time, may be resumed. So the checkpoint has the task both ended and unfinished.
        unfinished = checkpoint["callbacks"][self.state_key]
        self.rehearsal.end_task()
        ended = self.rehearsal.state_dict()
        checkpoint["callbacks"][self.state_key] = ended | {"unfinished": unfinished}
        self.rehearsal.load_state_dict(unfinished)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._end_task()
        if multiprocessing.parent_process() is not None and trainer.local_rank == 0:
            # Under ddp_spawn and ddp_fork this is a worker, whose `state` goes back to the parent.
            vars(trainer.state)[f"camels {self.rehearsal.token}"] = _Parcel(self.rehearsal)

    def _end_task(self) -> None:
        if self.rehearsal.is_within_a_task:
            self.rehearsal.end_task()

    def state_dict(self) -> dict[str, Any]:
        return self.rehearsal.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._is_evaluating:  # testing an earlier checkpoint must not undo the task's end
            self.rehearsal.load_state_dict(state_dict.get("unfinished", state_dict))


def _batch_of_each(loaders: Any, batch: Any) -> Iterator[Any]:
    """Lightning nests the batches of several loaders as the loaders are nested."""
    if isinstance(loaders, Mapping):
        for key, loader in loaders.items():
            yield from _batch_of_each(loader, batch[key])
    elif isinstance(loaders, list | tuple):
        for loader, part in zip(loaders, batch, strict=True):
            yield from _batch_of_each(loader, part)
    elif batch is not None:  # as it is for a loader that has run out
        yield batch


class _Parcel:
    """Unpickling it in the parent process gives the original rehearsal its worker's state.

    Lightning sends back only weights and metrics, and calls no hook in the parent.
    """

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal

    def __deepcopy__(self, _memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()  # as tensors they would be shared memory, which ends with the worker
        torch.save(self._rehearsal.state_dict(), file)
        return _deliver, (self._rehearsal.token, file.getvalue())


def _deliver(token: str, saved: bytes) -> None:
    if (original := Rehearsal.find(token)) is not None:
        state = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
        original.resize(state["memory"]["capacity"])
        original.load_state_dict(state)
