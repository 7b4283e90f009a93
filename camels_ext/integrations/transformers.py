"""CAMELS in Hugging Face's Trainer, and in the trainers that derive from it."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from camels_ext._native import torch_internals
from camels_ext.integrations import _private_folder
from camels_ext.rehearsal import Rehearsal

try:
    from transformers import Trainer
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install camels-ext's [transformers] extra.") from error

__all__ = ["CamelsTrainer", "RehearsalMixin"]

_Base = Trainer if TYPE_CHECKING else object
_LABEL_KEYS = "labels", "label"


class RehearsalMixin(_Base):  # type: ignore[misc, valid-type]
    """Gives a trainer the argument ``rehearsal``. Name it before the trainer among the bases.

    With ``task_loss=None``, each step is the trainer's own plus ``rehearsal.loss()``, and the
    memory stays as it is. Otherwise each step is ``rehearsal.observe``, and each ``train`` is a
    task. Without a head, the model then gets the labels too, so the task loss may be its own:
    ``lambda output, labels: output.loss``.

    The terms are logged as ``rehearsal/anchor`` and so on. The rehearsal's state holds raw
    samples, so it is in no folder of a model or a checkpoint. That of each checkpoint is kept in
    ``output_dir/_rehearsal``, where ``resume_from_checkpoint`` finds it.

    Args:
        *args: As for the trainer.
        rehearsal: Its encoder must be the model that the trainer is given.
        **kwargs: As for the trainer.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(RehearsalMixin)]:
            raise TypeError(f"name RehearsalMixin before the trainer in {cls.__name__}'s bases")

    def __init__(self, *args: Any, rehearsal: Rehearsal, **kwargs: Any) -> None:
        if not isinstance(rehearsal, Rehearsal):
            raise TypeError(f"rehearsal must be a Rehearsal, got {type(rehearsal).__name__}")
        super().__init__(*args, **kwargs)
        self.rehearsal = rehearsal
        self._unlogged: defaultdict[str, list[Tensor]] = defaultdict(list)
        # A trainer may put adapters around the model that it was given.
        given = self.model.get_base_model() if hasattr(self.model, "get_base_model") else None
        if rehearsal.encoder is not self.model and rehearsal.encoder is not given:
            raise ValueError(
                "the rehearsal's encoder must be the trainer's model: give both the same object, "
                "and do without model_init"
            )
        rehearsal.encoder = self.model
        if self.args.n_gpu > 1:
            raise ValueError("for several GPUs, start a process for each with torchrun")
        if rehearsal.task_loss is not None:
            self._prepare_to_observe()

    def _prepare_to_observe(self) -> None:
        if hasattr(self, "collect_features"):
            raise ValueError(
                "sentence-transformers' losses run the model themselves, so they cannot be "
                "replayed: make the rehearsal with task_loss=None"
            )
        if getattr(self, "padding_free", False):
            raise ValueError(
                "packed rows cannot be joined with replayed ones: turn packing and padding_free "
                "off, or make the rehearsal with task_loss=None"
            )
        if self.compute_loss_func is not None or self.label_smoother is not None:
            raise ValueError(
                "put compute_loss_func or label smoothing into the rehearsal's task_loss, since "
                "replayed rows need them too"
            )
        tokenizer = getattr(self.data_collator, "tokenizer", self.processing_class)
        if getattr(tokenizer, "padding_side", None) == "left":
            self.rehearsal.padding_side = "left"

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Any:
        if self.rehearsal.encoder is not model:  # which DDP or FSDP has wrapped
            self.rehearsal.encoder = model
        anchor: Tensor | float = 0.0
        if self.rehearsal.task_loss is None and not self._has_one_backward_pass:
            # A backward pass of its own frees the anchor's activations before the step's are made.
            # The ranks then average both gradients, in the step's backward pass.
            loss = self._anchor() / self.current_gradient_accumulation_steps
            if loss.requires_grad:  # it does not where only a head learns
                self.accelerator.backward(loss)
            anchor = loss.detach()
        loss = super().training_step(model, inputs, num_items_in_batch)
        for name, term in self.rehearsal.terms.items():
            self._unlogged[name].append(term)
        return loss + anchor

    @property
    def _has_one_backward_pass(self) -> bool:
        """DeepSpeed and the LOMO optimisers change the weights within a backward pass."""
        return bool(self.is_deepspeed_enabled) or "lomo" in self.args.optim

    def _anchor(self) -> Tensor:
        with self.accelerator.autocast():
            return self.rehearsal.loss()

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        is_step = model.training and not return_outputs
        only_anchors = self.rehearsal.task_loss is None
        if is_step and not only_anchors:
            # A batch with no label has no mean loss, so that one is left to the Trainer.
            share = self._share_of(inputs, num_items_in_batch)
            if share > 0:
                return self._as_share(self._observe(inputs), share, num_items_in_batch)
        loss = super().compute_loss(
            model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
        )
        if is_step and only_anchors and self._has_one_backward_pass:
            share = 1 / self.current_gradient_accumulation_steps
            return loss + self._as_share(self._anchor(), share, num_items_in_batch)
        return loss

    def _observe(self, inputs: dict[str, Any]) -> Tensor:
        key = next((key for key in _LABEL_KEYS if key in inputs), None)
        x = inputs if self.rehearsal.head is None else {k: v for k, v in inputs.items() if k != key}
        return self.rehearsal.observe(x, None if key is None else inputs[key])

    def _share_of(self, inputs: dict[str, Any], items: Any) -> float:
        """A batch's share of the step, whose labels the Trainer may have counted as ``items``."""
        if items is None:
            return float(1 / self.current_gradient_accumulation_steps)
        labels = inputs["labels"]
        own = (labels[..., 1:] if torch_internals.shifts_labels(self) else labels).ne(-100).sum()
        ranks = self.args.world_size if self.args.average_tokens_across_devices else 1
        return float(own * ranks / items)

    def _as_share(self, loss: Tensor, share: float, items: Any) -> Tensor:
        """What to give the Trainer, so that ``share`` of ``loss`` enters the update."""
        is_taken_as_it_is = getattr(self, "loss_is_scaled_for_ga", None)
        if is_taken_as_it_is is None:
            has_counted = self.model_accepts_loss_kwargs and items is not None
            is_taken_as_it_is = has_counted or self.compute_loss_func is not None
        return loss * share * (1 if is_taken_as_it_is else self.current_gradient_accumulation_steps)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            for name, terms in sorted(self._unlogged.items()):
                mean = self.accelerator.reduce(torch.stack(terms).float().mean(), "mean")
                logs[f"rehearsal/{name}"] = mean.item()
            self._unlogged.clear()
        super().log(logs, *args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        rehearsal, folder = self.rehearsal, resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            self._resume(Path(folder))
        if rehearsal.task_loss is None and len(rehearsal.memory) == 0 < rehearsal.memory.capacity:
            raise ValueError("there is nothing to anchor: call rehearsal.end_task(data) first")
        try:
            result = super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            rehearsal.encoder = self.model
            self._unlogged.clear()
        if self.args.should_save and self.args.save_total_limit:
            _private_folder.prune(Path(self.args.output_dir))
        if rehearsal.is_within_a_task:
            rehearsal.end_task()
        return result

    def _resume(self, checkpoint: Path) -> None:
        file = _private_folder.find_state(checkpoint)
        if file is not None:
            self.rehearsal.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
        # An anchor never changes in training, so one that the script has made again will do.
        elif self.rehearsal.task_loss is not None or len(self.rehearsal.memory) == 0:
            raise FileNotFoundError(
                f"the rehearsal's state for {checkpoint} is missing. It belongs in "
                f"{_private_folder.state_of(checkpoint)}."
            )

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        folder = Path(output_dir or self.args.output_dir)
        # Every upload is preceded by a call of this method.
        if self.args.should_save and self.hub_model_id is not None:
            _private_folder.take_in_loose_states(Path(self.args.output_dir))
        is_checkpoint = folder.name == f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if self.args.should_save and is_checkpoint:
            if self.args.save_total_limit:
                _private_folder.prune(folder.parent)
            _private_folder.save_state(self.rehearsal.state_dict(), folder)
        super().save_model(output_dir, *args, **kwargs)


class CamelsTrainer(RehearsalMixin, Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with the argument ``rehearsal`` of :class:`RehearsalMixin`."""
