"""A GPU that is not there: tensors that claim a device of their own, and hold CPU values.

It refuses mixed devices as CUDA does, and records each operation that would make the host wait.
Registering it changes torch for the whole process, so only `pytest --device pretend` does that.
"""

import contextlib
import functools
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from camels_ext import reference, transfer
from camels_ext._native import library
from camels_train import devices

NAME = "pretend"
aten = torch.ops.aten

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READING_A_STATUS = {aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd}
_NOT_ON_MPS = {aten._cdist_backward, aten._linalg_eigh}  # in torch 2.11

# The pretend device joins those that hold the device that it stands for.
_SETS_OF_DEVICE_TYPES = [
    (devices, "_GPU_TYPES"),
    (transfer, "_NEEDS_PINNED_MEMORY"),
    (transfer, "_NEEDS_BLOCKING_COPY"),
]


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, item) for item in value)
    return value


def _callers():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield Path(frame.f_code.co_filename), frame.f_lineno


def _place():
    """The innermost line of the product."""
    ours = (
        f"{f.name}:{line}" for f, line in _callers() if {*f.parts} & {"camels_ext", "camels_train"}
    )
    return next(ours, "the test")


class PretendTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls,
            held.shape,
            strides=held.stride(),
            storage_offset=held.storage_offset(),
            dtype=held.dtype,
            device=torch.device(NAME, 0),
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return GPU.__torch_dispatch__(operator, types, args, kwargs)

    @property
    def is_mps(self):
        return GPU.like_mps

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def __repr__(self):
        return f"{NAME}({self.held})"


class PretendGpu(TorchDispatchMode):
    """Also serves as `torch.pretend`, the counterpart of `torch.cuda`."""

    def __init__(self):
        super().__init__()
        self.like_mps = False
        self.waits = []
        self._generator = torch.Generator()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        pin = kwargs.pop("pin_memory", False)
        tensors = []
        _mapped(tensors.append, [*args, *kwargs.values()])
        reads_device = any(isinstance(tensor, PretendTensor) for tensor in tensors)
        target = kwargs.get("device")
        ends_on_device = reads_device if target is None else target.type == NAME
        if not reads_device and not ends_on_device:
            result = operator(*args, **kwargs)
            if pin:
                result.untyped_storage().counts_as_pinned = True
            return result
        if operator is torch.ops.camels_ext_reference.span_basis.default:
            with self:  # it is plain Python, whose own operations must be seen
                return reference.span_basis._init_fn(*args)
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
            with self:  # likewise, where no autograd has taken it apart already
                return operator._op_dk(_COMPOSITE, *args, **kwargs)

        self._check(operator, args, kwargs, tensors, ends_on_device)
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        result = self._compute(operator, args, kwargs)
        if torch.Tag.inplace_view in operator.tags:
            return return_and_correct_aliasing(operator, args, kwargs, args[0])
        given = {} if operator.is_view else {id(_held(tensor)): tensor for tensor in tensors}
        wrap = self._wrap if ends_on_device else lambda tensor: tensor
        return _mapped(lambda out: given[id(out)] if id(out) in given else wrap(out), result)

    def _compute(self, operator, args, kwargs):
        args, kwargs = _mapped(_held, args), {k: _mapped(_held, v) for k, v in kwargs.items()}
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            torch.set_rng_state(self._generator.get_state())
            result = operator(*args, **kwargs)
            self._generator.set_state(torch.get_rng_state())
        return result

    def _wrap(self, held):
        # GradScaler avoids float64 on the real one, which it knows by name.
        is_refused = self.like_mps and held.dtype == torch.float64
        if is_refused and all(file.name != "grad_scaler.py" for file, _ in _callers()):
            raise TypeError(f"MPS has no float64, at {_place()}")
        return PretendTensor(held)

    def _check(self, operator, args, kwargs, tensors, ends_on_device):
        family = operator.overloadpacket
        if family is aten._to_copy:
            self._check_copy(args[0], ends_on_device, kwargs.get("non_blocking"))
        elif family is aten.copy_:
            self._check_copy(args[1], not args[0].is_cpu, any(args[2:]))
        elif family in _INDEXING:
            self._check_indexing(operator, *args[:3])
        elif self.like_mps and kwargs.get("found_inf") is not None:
            raise RuntimeError(f"{operator} ignores found_inf on MPS, at {_place()}")
        elif self.like_mps and family in _NOT_ON_MPS:
            raise NotImplementedError(f"MPS has no {operator}, at {_place()}")
        else:
            # Only elementwise operators take a single number from the CPU, and never to write it.
            takes_numbers = torch.Tag.pointwise in operator.tags
            writes_to_cpu = operator._schema.is_mutable and tensors[0].is_cpu
            is_mixed = any(t.is_cpu and (t.ndim or not takes_numbers) for t in tensors)
            if (writes_to_cpu or is_mixed) and "device" not in kwargs:
                raise RuntimeError(f"{operator} got tensors on two devices, at {_place()}")
            if family in _READING_A_STATUS or _READING_TAGS.intersection(operator.tags):
                self._wait(operator)

    def _check_copy(self, source, to_device, non_blocking):
        if source.is_cpu != to_device or source.numel() == 0:
            return
        if non_blocking and self.like_mps:
            raise RuntimeError(f"MPS may copy from memory that has been freed, at {_place()}")
        is_pinned = source.is_cpu and hasattr(source.untyped_storage(), "counts_as_pinned")
        if not (non_blocking and is_pinned):
            self._wait("a copy to the device" if to_device else "a copy to the host")

    def _check_indexing(self, operator, tensor, indices, values=None):
        if tensor.is_cpu or (values is not None and values.is_cpu and values.ndim):
            raise RuntimeError(f"{operator} got tensors on two devices, at {_place()}")
        for index in indices:
            if index is not None and (index.is_cpu or index.dtype == torch.bool):
                self._wait("an index from the host" if index.is_cpu else "a mask")

    def _wait(self, cause):
        self.waits.append(f"{cause}, at {_place()}")

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed(self, seed):
        self._generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device):
        return self._generator.get_state()

    def set_rng_state(self, state, device):
        self._generator.set_state(state)


def _held(tensor):
    return tensor.held if isinstance(tensor, PretendTensor) else tensor


GPU = PretendGpu()


def _linear_under_autocast(*operands):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return aten.linear(*_mapped(lambda tensor: tensor.to(dtype), operands))


@functools.cache
def _register():
    """Returns what must stay alive for the registration to last."""
    _setup_privateuseone_for_python_backend(NAME, GPU)
    torch.autograd.set_multithreading_enabled(False)  # so that a wait in backward has a place
    every_operator, linear = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    every_operator.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    linear.impl("linear", _linear_under_autocast, "AutocastPrivateUse1")
    return every_operator, linear


@contextlib.contextmanager
def pretending(like_mps=False):
    """As CUDA it has pinned memory, and kernels, for which the CPU's stand in. MPS has neither."""
    _register()
    problem = library.problem
    with pytest.MonkeyPatch.context() as patch, GPU:
        patch.setattr(GPU, "like_mps", like_mps)
        for module, name in _SETS_OF_DEVICE_TYPES:
            if ("mps" if like_mps else "cuda") in getattr(module, name):
                patch.setattr(module, name, {NAME})
        if not like_mps:
            patch.setattr(library, "problem", lambda _: problem(torch.device("cpu")))
        yield torch.device(NAME)
