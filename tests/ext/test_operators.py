"""The registered operators, and the package around them."""

import doctest
import os
import subprocess
import sys

import pytest
import torch

from camels_ext import losses, margin, recipes, reference, rehearsal, replay
from camels_ext._native.autograd import Objective
from camels_ext.memory import _buffer
from support.engines import make_batch
from support.tokens import make_mask, make_tokens


@pytest.mark.dispatcher
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(5, 6, 8), (3, 0, 8)], ids=str)
def test_opcheck(engine, shape, dtype):
    z_current, z_replay, z_ref, ids = map(engine.put, make_batch(*shape, dtype=dtype))
    ops = torch.ops.camels_ext
    if engine.backend == "reference":
        calls = [(reference.span_basis, (z_ref, torch.float32))]
    else:
        calls = [
            (ops.camels_loss, (z_current, z_replay, z_ref, ids, 2.0, 1.0, 0.5, False, True, True)),
            (ops.camels_loss, (None, z_replay, z_ref, None, 1.0, 0.0, 0.0, True, False, False)),
            (ops.projection_loss, (z_current, z_ref.T, True)),
            (ops.projection_by_torch, (z_current, z_ref.T, True)),
            (ops.span_basis, (z_ref,)),
            (
                ops.scale_gradients,
                (z_current.float().sum(), z_current.float(), dtype, z_ref.float(), dtype),
            ),
        ]
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def token_calls(z, z_ref, mask):
    """Valid arguments for each operator on tokens."""
    exact = z.to(reference.compute_dtype(z))
    columns, weights, pairs = exact.new_ones(z.shape[2]), exact.sum(2), exact @ exact.mT
    calls = {
        "anchor_distances": (z, z_ref, mask, columns, columns),
        "anchor_gradient": (z, z_ref, mask, columns, columns, weights),
        "unit_factors": (z, z_ref, mask, 2.0, z.dtype),
        "unit_gradient": (z, mask, exact, weights),
        "gram_change": (pairs, pairs, 1.0, -1.0, True, z.dtype),
        "gram_sample_sums": (z, z_ref[..., :3], mask, False, z.dtype == torch.bfloat16, True),
        "gram_row_sums": (z[0], z_ref[0], mask[0].long()),
        "gram_row_gradient": (z[0], z_ref[0], None, weights[0]),
    }
    if z.is_cpu:
        calls["fused_gram_sums"] = z, z_ref, mask, False, 1.0, True
        calls["bfloat16_errors"] = z, z_ref, mask
    return calls


@pytest.mark.native
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 70, 8), (2, 0, 8)], ids=str)
def test_opcheck_on_tokens(device, shape, dtype):
    z, z_ref = make_tokens(*shape, dtype=dtype)
    for name, arguments in token_calls(*(t.to(device) for t in (z, z_ref, make_mask(z)))).items():
        results = torch.library.opcheck(getattr(torch.ops.camels_ext, name), arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.native
def test_a_direct_call_on_tokens_cannot_read_out_of_bounds():
    z, z_ref = make_tokens(2, 5, 8)
    for name, arguments in token_calls(z, z_ref, make_mask(z)).items():
        if name.startswith(("gram_sample_sums", "gram_row")):  # in Python, on top of the others
            continue
        for position in range(1, len(arguments)):
            if isinstance(arguments[position], torch.Tensor):
                short = *arguments[:position], arguments[position][1:], *arguments[position + 1 :]
                with pytest.raises(RuntimeError, match="must"):
                    getattr(torch.ops.camels_ext, name)(*short)


@pytest.mark.native
@pytest.mark.parametrize(
    ("position", "value"),
    [(0, torch.ones(5, 7)), (1, torch.ones(5, 8)), (2, torch.ones(8)), (3, torch.arange(5))],
)
def test_a_direct_call_cannot_read_out_of_bounds(position, value):
    arguments = list(make_batch(5, 6, 8))
    arguments[position] = value
    with pytest.raises(RuntimeError, match="must"):
        torch.ops.camels_ext.camels_loss(*arguments, 1.0, 1.0, 1.0, False, True, True)


@pytest.mark.native
def test_an_objective_lines_up_with_the_arguments_of_the_operator():
    names = [a.name for a in torch.ops.camels_ext.camels_loss.default._schema.arguments]
    assert names == ["z_current", "z_replay", *Objective._fields, "want_current", "want_replay"]


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_library_needs_torch_alone():
    code = """
import sys
sys.modules.update(dict.fromkeys("numpy click rich sklearn torchvision camels_train".split()))
import torch
from camels_ext.losses import manifold_loss
print(round(manifold_loss(torch.ones(2, 2), torch.eye(2)).item(), 4))
"""
    assert run_python(code) == "0.5"


@pytest.mark.native
@pytest.mark.parametrize(
    ("isa", "expected"), [("portable", "True portable"), ("sse9", "False CAMELS")]
)
def test_the_environment_chooses_the_instruction_set(isa, expected):
    code = "import camels_ext; s = camels_ext.backends.native_status(); print(s.usable, s.detail)"
    assert run_python(code, CAMELS_CPU_ISA=isa).startswith(expected)


@pytest.mark.parametrize("module", [losses, margin, _buffer, recipes, rehearsal, replay])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted > 0
    assert result.failed == 0
