"""An engine is one implementation of the losses. Every contract test runs on each of them."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from camels_ext.backends import native_status
from camels_ext.losses import camels_loss
from support import oracle
from support.cuda_host import on_the_host

CPU_FLAGS = {
    "portable": set(),
    "avx2": {"avx2", "fma"},
    "avx512": {"avx512f", "avx512vl", "avx512bw"},
}

HOST_ENGINES = [f"cuda-host-{order}" for order in ("forward", "reverse", "random")]


def make_batch(current, replay, width, tasks=3, *, drift=0.3, dtype=torch.float32, seed=0):
    """(z_current, z_replay, z_ref, task_ids), with z_replay a drifted z_ref."""
    generator = torch.Generator().manual_seed(seed)
    z_current, z_ref, noise = (
        torch.randn(rows, width, generator=generator, dtype=torch.float64)
        for rows in (current, replay, replay)
    )
    task_ids = torch.randint(tasks, (replay,), generator=generator)
    return z_current.to(dtype), (z_ref + drift * noise).to(dtype), z_ref.to(dtype), task_ids


@dataclass
class Engine:
    backend: str
    device: str = "cpu"

    def put(self, tensor):
        """A new leaf on the engine's device, with the same strides and offset."""
        if tensor is None:
            return None
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        storage = tensor.detach().as_strided([elements], [1], 0).to(self.device, copy=True)
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()

    def inputs(self, z_current, z_replay, z_ref, task_ids):
        leaves = [self.put(z).requires_grad_() for z in (z_current, z_replay)]
        return *leaves, self.put(z_ref), self.put(task_ids)

    def evaluate(self, *batch, **options):
        inputs = self.inputs(*batch)
        loss = camels_loss(*inputs, backend=self.backend, **options)
        return loss.detach().cpu(), [g.cpu() for g in torch.autograd.grad(loss, inputs[:2])]

    def check(self, *batch, **options):
        """Holds camels_loss and both of its gradients to the oracle, and returns them."""
        loss, gradients = self.evaluate(*batch, **options)
        expected, expected_gradients = oracle.camels(*batch, **options)
        oracle.assert_loss(loss, expected)
        for z, actual, wanted in zip(batch[:2], gradients, expected_gradients, strict=True):
            oracle.assert_gradient(actual, wanted, z)
        return loss, gradients


def _processor_flags():
    """Read from the system, so that a build which fails to select itself fails its tests."""
    info = Path("/proc/cpuinfo")
    return set(info.read_text().split()) if info.exists() else set()


@contextlib.contextmanager
def open_engine(name):
    if name == "reference":
        yield Engine("reference")
        return
    if name == "gpu-reference":
        yield Engine("reference", "cuda")
        return
    status = native_status("cuda" if name == "gpu" else "cpu")
    assert status.usable, status.detail
    if name == "gpu":
        yield Engine("native", "cuda")
        return
    if name in HOST_ENGINES:
        with on_the_host(name.removeprefix("cuda-host-")):
            yield Engine("native")
        return
    if not CPU_FLAGS[name] <= _processor_flags():
        pytest.skip(f"this processor has no {name}")
    assert torch.ops.camels_ext.select_cpu_isa(name) == name
    try:
        yield Engine("native")
    finally:
        torch.ops.camels_ext.select_cpu_isa(status.detail)


def kahan_rows(rows, width, cosine):
    """Kahan's matrix, rotated: its condition number grows far faster than its pivots shrink."""
    lower, left = torch.zeros(rows, rows).double(), torch.ones(rows).double()
    for step in range(rows):
        # Later rows lean a little further, so that pivoting keeps the order.
        cosines = cosine * (1 + 1e-4 * torch.arange(step + 1, rows))
        lower[step, step] = left[step].sqrt()
        lower[step + 1 :, step] = -cosines * left[step + 1 :].sqrt()
        left[step + 1 :] *= 1 - cosines.double().square()
    return (lower @ torch.linalg.qr(torch.randn(width, rows).double()).Q.T).float()
