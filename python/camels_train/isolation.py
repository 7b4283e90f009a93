"""The process-wide state that training needs, set for just as long as a run."""

import contextlib
from collections.abc import Iterator

import torch

from camels_train import seeding

_MORE_THAN_ONE_THREAD_TAKES = 2**17


@contextlib.contextmanager
def _deterministic_cudnn() -> Iterator[None]:
    """Otherwise a convolution's gradient may round differently in each run."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@contextlib.contextmanager
def _flushing_subnormals() -> Iterator[None]:
    """Adam's moments for idle weights decay into subnormal numbers, which are slow to work with."""
    was_flushing = bool(torch.tensor(torch.finfo(torch.float32).tiny, dtype=torch.float32) / 2 == 0)
    # Starts torch's threads now: any that started later would inherit the mode, and keep it.
    torch.ones(_MORE_THAN_ONE_THREAD_TAKES)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@contextlib.contextmanager
def _in_float32() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    with (
        seeding.restoring_afterwards(torch.device("cpu")),
        _deterministic_cudnn(),
        _in_float32(),
        _flushing_subnormals(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Makes a GPU the current one, and gives its generator back afterwards."""
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with current, seeding.restoring_afterwards(device):
        yield
