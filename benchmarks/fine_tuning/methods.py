"""Fine-tuning one piece of work by one method."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camels_ext.integrations.transformers import RehearsalMixin
from camels_ext.rehearsal import Rehearsal
from fine_tuning.work import Work

PLAIN, AVERAGED, OURS, GRAM = "plain fine-tuning", "weight averaging", "ours", "ours with Gram"


class Method(NamedTuple):
    name: str
    weight: float | None = None  # of its term, or for averaging, of the fine-tuned weights


class _Stock:
    """Adds nothing to a trainer."""


class _WithTerm:
    """Adds a rival's term as ours is added: in a backward pass of its own, before the step."""

    term: Callable[[], Tensor]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self.term().backward()
        return super().training_step(*args, **kwargs)  # type: ignore[misc]


def _trainer(work: Work, model: Any, method: Method, seed: int, **arguments: Any) -> Any:
    name, weight = method
    if name == PLAIN:
        return work.trainer(model, _Stock, seed=seed, **arguments)()
    if name in (OURS, GRAM):
        rehearsal = Rehearsal(model, None, 500, lambda_man=weight)
        rehearsal.end_task([work.stored])
        if rehearsal.replay_batch != work.replayed:
            raise ValueError(f"the rivals must replay {rehearsal.replay_batch} samples, as we do")
        return work.trainer(model, RehearsalMixin, seed=seed, **arguments)(rehearsal=rehearsal)

    term, generator = work.rival(name, model), torch.Generator().manual_seed(seed)
    trainer = work.trainer(model, _WithTerm, seed=seed, **arguments)()
    passes = [torch.randperm(work.stored_count, generator=generator) for _ in range(100)]
    batches = iter(torch.cat(passes).split(work.replayed))
    trainer.term = lambda: (weight or 0) * term(next(batches))
    return trainer


def fine_tuned(work: Work, method: Method, seed: int, callback: Any = None) -> Any:
    torch.manual_seed(seed)
    model = work.model()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = _trainer(work, model, method, seed, output_dir=folder)
        if callback is not None:
            trainer.add_callback(callback)
        trainer.train()
    return model


@torch.no_grad()
def averaged(work: Work, tuned: Any, share: float) -> Any:
    """``share`` of the fine-tuned weights, and the rest of the pretrained ones."""
    model = work.model()
    for (name, weight), new in zip(model.named_parameters(), tuned.parameters(), strict=True):
        # LoRA's change is the product of two factors, of which the second begins at zero.
        weight.lerp_(new, 1.0 if "lora_A" in name else share)
    return model
