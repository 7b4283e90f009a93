"""Randomness: independent streams for each use of it, and the process's global generators."""

import contextlib
import hashlib
import pickle
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def derive_seed(seed: int, *purpose: str | int) -> int:
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:7], "little")


def generator(seed: int, *purpose: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, *purpose))


def seed_other_libraries(seed: int, *purpose: str | int) -> None:
    """Python's and NumPy's global generators, which a user's Dataset or model may draw from."""
    derived = derive_seed(seed, *purpose)
    random.seed(derived)
    np.random.seed(derived % 2**32)


def seed_globally(seed: int, purpose: str, device: torch.device | None = None) -> None:
    """Unlike torch.manual_seed, this leaves the GPUs alone that the run does not use."""
    seed_other_libraries(seed, purpose)
    torch.default_generator.manual_seed(derive_seed(seed, purpose))
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(derive_seed(seed, purpose))


def device_state(device: torch.device) -> dict[str, Tensor]:
    """The state of a GPU's own generator, under the GPU's type."""
    if device.type == "cpu":
        return {}
    return {device.type: torch.get_device_module(device).get_rng_state(device)}


def restore_device_state(device: torch.device, state: dict[str, Tensor]) -> None:
    """A run that has moved to another type of device keeps that one's freshly seeded generator."""
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def global_state(device: torch.device) -> object:
    """Compares unequal after any draw from a global generator."""
    own = [state.tolist() for state in (torch.get_rng_state(), *device_state(device).values())]
    return own, pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def restoring_afterwards(device: torch.device) -> Iterator[None]:
    python, numpy, on_device = random.getstate(), np.random.get_state(), device_state(device)
    on_cpu = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(on_cpu)
        restore_device_state(device, on_device)
