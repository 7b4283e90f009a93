"""Compares a device's kernels with the reference, on shapes that reach each of their paths."""

import warnings
from typing import Literal

import torch
from torch import Tensor

from camels_ext.losses import camels_loss, projection_loss, subspace_basis

TOLERANCE = 1e-4
# Current rows, replay rows, D and tasks.
_SHAPES = [(128, 48, 64, 5), (40, 70, 130, 3), (70, 100, 200, 2), (9, 2100, 8, 8)]


def _outputs(batch: list[Tensor], backend: Literal["native", "reference"]) -> list[Tensor]:
    z_current, z_replay = (z.detach().requires_grad_() for z in batch[:2])
    z_ref, task_ids = batch[2:]
    basis = subspace_basis(z_ref[:4], backend=backend)
    loss = camels_loss(z_current, z_replay, z_ref, task_ids, lambda_anchor=0.01, backend=backend)
    loss = loss + projection_loss(z_current, basis, backend=backend)
    return [loss.detach(), *torch.autograd.grad(loss, [z_current, z_replay])]


def largest_error(device: str) -> float:
    """Over losses and gradients, relative to their size. NaN if any of them is."""
    generator = torch.Generator().manual_seed(0)
    errors = []
    for current, replay, width, tasks in _SHAPES:
        for dtype in (torch.float32, torch.float64):
            rows = current, replay, replay
            batch = [torch.randn(n, width, generator=generator, dtype=dtype) for n in rows]
            batch.append(torch.randint(tasks, (replay,), generator=generator))
            with warnings.catch_warnings(action="ignore"):  # the tall shape spans everything
                expected = _outputs(batch, "reference")
                actual = _outputs([tensor.to(device) for tensor in batch], "native")
            errors += [
                (a.cpu() - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)
            ]
    return torch.tensor(errors).max().item()
