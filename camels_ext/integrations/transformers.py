"""CAMELS in Hugging Face's Trainer."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from camels_ext import _batches
from camels_ext.rehearsal import Rehearsal

try:
    from transformers import Trainer
    from transformers.trainer_utils import get_last_checkpoint
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install camels-ext's [transformers] extra.") from error

__all__ = ["CamelsTrainer"]

_FILE = "rehearsal.pt"


class CamelsTrainer(Trainer):  # type: ignore[misc]
    """A Trainer whose steps are ``rehearsal.observe``, and whose every ``train`` is a task.

    The model gets the whole batch, labels included, so the task loss may be the model's own:
    ``lambda output, labels: output.loss``. With ``task_loss=None`` the step is the Trainer's usual
    one, plus ``rehearsal.loss()``, and the memory stays as it is.

    Each checkpoint holds the rehearsal's state as ``rehearsal.pt``, and so does ``save_model``.

    Args:
        *args: As for Trainer.
        rehearsal: Its encoder must be the model that is trained.
        **kwargs: As for Trainer.
    """

    def __init__(self, *args: Any, rehearsal: Rehearsal, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rehearsal = rehearsal
        if rehearsal.encoder is not self.model:
            raise ValueError(
                "the rehearsal's encoder must be the Trainer's model: make the rehearsal after "
                "adding any adapters, and do without model_init"
            )
        if self.compute_loss_func is not None or self.label_smoother is not None:
            raise ValueError(
                "put compute_loss_func or label smoothing into the rehearsal's task_loss, since "
                "replayed rows need them too"
            )
        if self.args.n_gpu > 1:
            raise ValueError("for several GPUs, start a process for each with torchrun")
        # The loss is a mean over one batch, so the Trainer must divide it when it accumulates.
        self.model_accepts_loss_kwargs = False
        tokenizer = getattr(self.data_collator, "tokenizer", self.processing_class)
        if getattr(tokenizer, "padding_side", None) == "left":
            table = rehearsal.memory.table
            if table.ragged and not table.padding.is_left:
                raise ValueError(
                    "the tokenizer pads on the left, and the stored samples were padded on the "
                    'right: make the rehearsal with padding_side="left"'
                )
            table.padding.is_left = True

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if return_outputs or not model.training:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        network, (unlabelled, labels) = self.rehearsal.network, _batches.unpack(inputs)
        if self.rehearsal.objective.task_loss is None:
            return super().compute_loss(model, inputs) + self.rehearsal.loss()
        bare, network.encoder = network.encoder, model  # which DDP or FSDP may have wrapped
        try:
            return self.rehearsal.observe(inputs if network.head is None else unlabelled, labels)
        finally:
            network.encoder = bare

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            if not Path(folder, _FILE).is_file():
                raise FileNotFoundError(f"{folder} has no {_FILE}: CamelsTrainer did not write it")
            state = torch.load(Path(folder, _FILE), map_location="cpu", weights_only=True)
            self.rehearsal.load_state_dict(state)
        memory = self.rehearsal.memory
        if self.rehearsal.objective.task_loss is None and len(memory) == 0 < memory.capacity:
            raise ValueError("there is nothing to anchor: call rehearsal.end_task(data) first")
        result = super().train(resume_from_checkpoint, *args, **kwargs)
        if self.rehearsal.is_within_a_task:
            self.rehearsal.end_task()
        return result

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            torch.save(self.rehearsal.state_dict(), Path(output_dir or self.args.output_dir, _FILE))
