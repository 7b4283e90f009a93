"""Seeing where the host waits for a device, be it CUDA or the pretend one."""

import contextlib
import warnings

import torch


@contextlib.contextmanager
def _cuda_sync_debug_mode(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def recorded_waits(device):
    """Gives a list, which describes each of the block's waits once the block has ended."""
    waits = []
    if device.type == "cuda":
        with warnings.catch_warnings(record=True, action="always") as caught:
            with _cuda_sync_debug_mode("warn"):
                yield waits
            synchronising = (w for w in caught if "called a synchronizing" in str(w.message))
            waits += [f"{warning.filename}:{warning.lineno}" for warning in synchronising]
    elif device.type == "cpu":
        yield waits
    else:
        recorded = torch.get_device_module(device).waits
        recorded.clear()
        yield waits
        waits += recorded


@contextlib.contextmanager
def never_waiting(device):
    if device.type == "cuda":
        with _cuda_sync_debug_mode("error"):
            yield
        return
    with recorded_waits(device) as waits:
        yield
    assert waits == []
