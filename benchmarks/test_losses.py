"""Forward plus backward in float32, beside the peers. Nothing here fails for being slow."""

import functools

import pytest
import torch

from cases import ALL_CASES, CONTENDERS, GRAPHED, one_pass
from peak_memory import cpu_peak_bytes, gpu_peak_bytes
from turns import take_turn


@functools.lru_cache(maxsize=1)
def inputs_and_expected(case, device):
    inputs = ALL_CASES[case].inputs(device)
    loss, gradients = one_pass("native", inputs)()
    return inputs, loss.detach(), gradients


@functools.lru_cache(maxsize=len(CONTENDERS) + len(GRAPHED) + 1)
def warm_pass(case, contender, device):
    """The pass, and its peak memory."""
    run = one_pass(contender, inputs_and_expected(case, device)[0])
    run()
    if contender not in CONTENDERS:
        return run, None
    return run, gpu_peak_bytes(run) if device == "cuda" else cpu_peak_bytes(case).get(contender)


def test_speed(benchmark, case, lap, contender, device, not_captured):
    if problem := not_captured.get((case, contender)):
        give_up = pytest.fail if contender == "native_graphed" else pytest.skip
        give_up(f"{contender} cannot be captured on {case}: {problem}")
    run, peak = warm_pass(case, contender, device)
    benchmark.group = case
    benchmark.extra_info.update(contender=contender, peak_bytes=peak)
    loss, gradients = take_turn(benchmark, run, device)
    _, expected_loss, expected_gradients = inputs_and_expected(case, device)
    assert [g.shape for g in gradients] == [g.shape for g in expected_gradients]
    if contender != "empty":
        torch.testing.assert_close(loss, expected_loss, rtol=1e-3, atol=0)
        for gradient, expected in zip(gradients, expected_gradients, strict=True):
            assert (gradient - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_matrix_product(benchmark, lap, dtype, device):
    size = 4096 if device == "cuda" else 1024
    a, b, out = torch.randn(3, size, size, dtype=getattr(torch, dtype), device=device)
    benchmark.group = "ceilings"
    benchmark.extra_info.update(type=dtype, flops=2 * size**3)
    assert take_turn(benchmark, lambda: torch.mm(a, b, out=out)[0, 0].item(), device) != 0
