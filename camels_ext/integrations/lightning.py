"""CAMELS as a PyTorch Lightning callback."""

from typing import Any

from camels_ext.rehearsal import Rehearsal

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install camels-ext's [lightning] extra.") from error

__all__ = ["CamelsCallback"]


class CamelsCallback(Callback):  # type: ignore[misc]
    """Ends a task with each ``fit``, and keeps ``rehearsal``'s state in the checkpoints.

    The module's ``training_step`` adds ``rehearsal.loss(z)`` to its own loss.
    """

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.rehearsal = rehearsal
        self._is_stored = False

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._is_stored = False

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # Where the end is known, store now: the last checkpoint is written before on_train_end.
        if trainer.current_epoch + 1 == trainer.max_epochs or (
            trainer.global_step == trainer.max_steps
        ):
            self.on_train_end(trainer, module)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._is_stored:
            self.rehearsal.end_task(trainer.train_dataloader)
            self._is_stored = True

    def state_dict(self) -> dict[str, Any]:
        return self.rehearsal.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rehearsal.load_state_dict(state_dict)
