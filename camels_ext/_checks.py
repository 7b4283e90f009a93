"""Argument checks and once-only warnings. None makes the host wait for a device."""

import math
import numbers
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from camels_ext._native import library, torch_internals

_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_INTEGERS = frozenset(
    {torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
)
BACKENDS = "auto", "native", "reference"
_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic in _warned:
        return
    _warned.add(topic)
    # Point at the first caller that is neither this package nor torch's Module machinery.
    ours = str(Path(__file__).parent), str(Path(torch.__file__).parent)
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")


def _check_float_type(name: str, z: Tensor) -> None:
    _check_tensor(name, z)
    if z.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {z.dtype}")


def check_floats(
    name: str, z: Tensor, shape: str = "(rows, D)", ndims: tuple[int, ...] = (2,)
) -> None:
    """By default it must be a matrix. ``shape`` describes ``ndims`` in the error."""
    _check_float_type(name, z)
    if z.ndim not in ndims:
        raise ValueError(f"{name} must have the shape {shape}, got {tuple(z.shape)}")


def check_embeddings(name: str, z: Tensor) -> None:
    if not isinstance(z, Tensor):
        raise TypeError(f"{name} must be a tensor of embeddings, got {type(z).__name__}")
    if z.ndim < 2:
        raise ValueError(f"{name} must have the shape (n, D, ...), got {tuple(z.shape)}")


def check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but must be on the device of {other_name}, "
            f"{other.device}"
        )


def check_current(name: str, z: Tensor, z_ref: Tensor) -> None:
    check_floats(name, z)
    check_device("z_ref", z_ref, name, z)
    if z.shape[1] != z_ref.shape[1]:
        raise ValueError(
            f"{name} and z_ref must have the same number of columns, got the shapes "
            f"{tuple(z.shape)} and {tuple(z_ref.shape)}"
        )


def check_same_shape(name: str, z: Tensor, z_ref: Tensor) -> None:
    if z.shape != z_ref.shape:
        raise ValueError(
            f"{name} and z_ref must have the same shape, got {tuple(z.shape)} and "
            f"{tuple(z_ref.shape)}"
        )


def check_rows_or_tokens(z: Tensor, z_ref: Tensor) -> None:
    """The two may differ in their widths."""
    check_floats("z", z, "(rows, D) or (B, N, D)", (2, 3))
    check_floats("z_ref", z_ref, "(rows, D) or (B, N, D)", (2, 3))
    check_device("z_ref", z_ref, "z", z)
    if z.shape[:-1] != z_ref.shape[:-1]:
        raise ValueError(
            "z and z_ref must have the same shape, but for their widths, got "
            f"{tuple(z.shape)} and {tuple(z_ref.shape)}"
        )


def check_mask(mask: Tensor | None, z: Tensor) -> Tensor | None:
    """Returns the mask as booleans."""
    if mask is None:
        return None
    _check_tensor("mask", mask)
    if mask.dtype != torch.bool and mask.dtype not in _INTEGERS and mask.dtype not in _FLOATS:
        raise TypeError(f"mask must be boolean, or hold 0 and 1, got {mask.dtype}")
    if mask.shape != z.shape[:-1]:
        raise ValueError(
            f"mask must have the shape {tuple(z.shape[:-1])}, one value for each embedding in z, "
            f"got {tuple(mask.shape)}"
        )
    check_device("mask", mask, "z", z)
    if mask.dtype == torch.bool:
        return mask
    counts = mask != 0
    # Weights or an additive mask would be misread. Only here does looking cost no wait or graph.
    is_readable = type(mask) is Tensor and mask.is_cpu and not torch.compiler.is_compiling()
    if is_readable and not torch_internals.is_transformed() and (counts & (mask != 1)).any():
        raise ValueError("mask must hold only 0 and 1, with 1 where an embedding counts")
    return counts


def check_columns(name: str, values: Tensor | None, z: Tensor) -> Tensor | None:
    """Checks that there is one value for each column of z, and returns them detached."""
    if values is None:
        return None
    _check_float_type(name, values)
    if values.shape != z.shape[-1:]:
        raise ValueError(
            f"{name} must have the shape ({z.shape[-1]},), one value for each column of z, "
            f"got {tuple(values.shape)}"
        )
    check_device(name, values, "z", z)
    return values.detach()


def check_task_ids(task_ids: Tensor | None, name: str, z: Tensor) -> None:
    if task_ids is None:
        return
    _check_tensor("task_ids", task_ids)
    if task_ids.dtype not in _INTEGERS:
        raise TypeError(f"task_ids must have an integer type, got {task_ids.dtype}")
    if task_ids.shape != z.shape[:1]:
        raise ValueError(
            f"task_ids must have the shape ({z.shape[0]},), one id for each row of {name}, "
            f"got {tuple(task_ids.shape)}"
        )
    check_device("task_ids", task_ids, name, z)


def check_batch(
    z_current: Tensor, z_replay: Tensor, z_ref: Tensor, task_ids: Tensor | None
) -> None:
    # At the paper's size the checks below would cost a third of the kernel, so the usual batch is
    # recognised in one expression.
    if type(z_current) is type(z_replay) is type(z_ref) is type(task_ids) is Tensor:
        shape, current_shape = z_ref.shape, z_current.shape
        if (
            z_current.dtype is z_replay.dtype is z_ref.dtype is torch.float32
            and task_ids.dtype is torch.int64
            and len(shape) == len(current_shape) == 2
            and z_replay.shape == shape
            and current_shape[1] == shape[1]
            and task_ids.shape == (shape[0],)
            and z_current.layout
            is z_replay.layout
            is z_ref.layout
            is task_ids.layout
            is torch.strided
            and (
                (z_current.is_cpu and z_replay.is_cpu and z_ref.is_cpu and task_ids.is_cpu)
                or z_current.device == z_replay.device == z_ref.device == task_ids.device
            )
        ):
            return
    check_floats("z_ref", z_ref)
    check_current("z_current", z_current, z_ref)
    check_floats("z_replay", z_replay)
    check_device("z_ref", z_ref, "z_replay", z_replay)
    check_same_shape("z_replay", z_replay, z_ref)
    check_task_ids(task_ids, "z_replay", z_replay)


def check_weight(name: str, value: float) -> float:
    if type(value) is not float:
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        value = float(value)
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")
    return value


def use_native(backend: str, like: Tensor) -> bool:
    check_choice("backend", backend, BACKENDS)
    if backend == "reference":
        return False
    problem = library.PROBLEMS["cpu"] if like.is_cpu else library.problem(like.device)
    # The operators have no rule for these, and forward mode would lose its tangents silently.
    if problem is None and not torch_internals.is_transformed():
        return True
    topic = like.device.type
    if problem is None:
        topic, problem = "transforms", "the kernels support neither torch.func nor forward-mode AD."
    if backend == "native":
        raise RuntimeError(f'backend="native" is not available: {problem}')
    if not torch.compiler.is_compiling():
        warn_once(
            topic,
            f"camels_ext is using its slower plain-PyTorch reference: {problem} "
            'Passing backend="reference" silences this.',
        )
    return False


def warn_if_span_is_full(z_ref: Tensor) -> None:
    rows, width = z_ref.shape
    if not torch.compiler.is_compiling() and rows >= width > 0:
        warn_once(
            "full span",
            f"z_ref has {rows} rows of width {width}, so it generally spans the whole latent "
            "space: the orthogonality term is then the constant 1, with no gradient. Use a "
            "smaller replay batch, a wider latent, or a truncated basis: "
            "projection_loss(z, subspace_basis(z_ref, rank=... or energy=...)).",
        )


def check_integer(name: str, value: int, minimum: int | None = None) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def check_state(state: Mapping[str, Any], version: int, own_key: str, owner: str) -> None:
    """Accepts every format version up to ``version``."""
    if state.get("format_version") not in range(1, version + 1):
        raise ValueError(
            f"the state has format_version {state.get('format_version')!r}, and this release "
            f"of camels-ext reads up to {version}"
        )
    if own_key not in state:
        raise ValueError(f"the state is not from {owner}.state_dict(): it lacks {own_key!r}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")
    return value


def check_callables(**optional: object) -> None:
    for name, value in optional.items():
        if value is not None and not callable(value):
            raise TypeError(f"{name} must be callable, got {type(value).__name__}")
