"""The data sets that `--data` knows by name."""

import contextlib
import io
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from camels_train.data.dataset import Dataset
from camels_train.data.inputs import InputFormat
from camels_train.data.samples import Samples
from camels_train.errors import UserError

# The torchvision class, and the folder that it reads.
_TORCHVISION = {
    "mnist": ("MNIST", "MNIST/raw"),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw"),
    "cifar10": ("CIFAR10", "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", "cifar-100-python"),
}
_DOWNLOAD_TIMEOUT_SECONDS = 30


def load(name: str, directory: Path) -> Dataset:
    return _digits() if name == "digits" else _from_torchvision(name, directory)


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.as_tensor(digits.images, dtype=torch.float32)[:, None]
    train, test = Samples(images, torch.as_tensor(digits.target).long()).hold_out(0.25)
    names = [str(digit) for digit in digits.target_names]
    return Dataset(train, test, names, InputFormat((1, 8, 8), scale=16))


@contextlib.contextmanager
def _download_timeout() -> Iterator[None]:
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(previous)


def _from_torchvision(name: str, directory: Path) -> Dataset:
    class_name, folder = _TORCHVISION[name]
    try:
        from torchvision import datasets
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"{name} is read through torchvision, which did not import ({error}). "
            "Install the torchvision release that matches your torch."
        ) from error
    source = getattr(datasets, class_name)
    try:
        with _download_timeout(), contextlib.redirect_stdout(io.StringIO()):
            train, test = (source(directory, train=part, download=True) for part in (True, False))
    except Exception as error:  # torchvision reports a bad file or connection in many types
        cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        raise UserError(
            f"Could not read or download {name} ({cause[0]}).\n"
            f"Put its files in {directory / folder} (or delete damaged ones there), point "
            "--data-dir at a copy, or use --data digits, which needs no download."
        ) from error
    parts = _samples(train), _samples(test)
    inputs = InputFormat(tuple(parts[0].x.shape[1:]), scale=255, as_bytes=True)
    # MNIST's classes read "0 - zero", and users' files will call that class 0.
    return Dataset(
        *parts,
        [label.split(" - ")[0] for label in train.classes],
        inputs,
        settings_read=("data_dir",),
    )


def _samples(source: Any) -> Samples:
    images = torch.as_tensor(source.data)
    images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2).contiguous()
    return Samples(images, torch.as_tensor(source.targets).long())
