"""Puts the CUDA kernels, executed on the host, behind the library's operators."""

import contextlib
import functools
import importlib.util
import math
from pathlib import Path

import pytest
import torch

from camels_ext._native import ops, tiles

BUILD = Path(__file__).parents[2] / "build" / "cmake"
OPERATORS = (
    *("camels_loss", "projection_loss", "span_basis", "scale_gradients"),
    *("anchor_distances", "anchor_gradient", "unit_factors", "unit_gradient", "gram_change"),
)
GUARD = 64


@functools.cache
def runner():
    library = next(BUILD.glob("cuda_host.*so"), None)
    assert library, "the host runner is not built: run `make test-cuda-host`"
    spec = importlib.util.spec_from_file_location("cuda_host", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def call(stream, name, *arguments):
    """The fake implementation says what to allocate. Outputs start as NaN, between guards."""
    fakes = ops.FAKES[name](*arguments)
    like = fakes if isinstance(fakes, tuple) else (fakes,)
    blocks = [torch.full((t.numel() + 2 * GUARD,), math.nan, dtype=t.dtype) for t in like]
    outputs = [
        b[GUARD : GUARD + t.numel()].view(t.shape) for b, t in zip(blocks, like, strict=True)
    ]
    getattr(stream, name)(*arguments, *outputs)
    assert all(b[:GUARD].isnan().all() and b[-GUARD:].isnan().all() for b in blocks)
    outputs = tuple(output.clone() for output in outputs)
    return outputs if isinstance(fakes, tuple) else outputs[0]


def bmm_as_on_a_gpu(left, right, out_dtype=None, *, out=None, bmm=torch.bmm):
    """A CPU lacks `out_dtype`. Products of 16-bit values are exact in float32."""
    dtype = out_dtype or left.dtype
    return bmm(left.to(dtype), right.to(dtype), out=out)


@contextlib.contextmanager
def on_the_host(order, seed=0):
    stream = runner().Stream(getattr(runner().Order, order), seed)
    with pytest.MonkeyPatch.context() as patch:
        for name in OPERATORS:
            patch.setattr(ops, name, functools.partial(call, stream, name))
        patch.setattr(tiles, "on_gpu", lambda z: True)
        patch.setattr(torch, "bmm", bmm_as_on_a_gpu)
        yield stream
