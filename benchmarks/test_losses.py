"""Forward plus backward in float32, beside the peers. Nothing here fails for being slow."""

import functools

import pytest
import torch

from cases import CASES, CONTENDERS, MILLION, one_pass
from peak_memory import gpu_peak_bytes, peak_bytes

# The contenders take turns, so that a slow spell of the machine falls on them all.
LAPS = 5


@functools.lru_cache(maxsize=len(CONTENDERS) + 1)
def checked_pass(case, contender, device):
    inputs = CASES[case].inputs(device)
    run = one_pass(contender, inputs)
    if contender == "empty":
        return run, None
    expected_loss, expected_gradients = one_pass("native", inputs)()
    loss, gradients = run()
    torch.testing.assert_close(loss, expected_loss, rtol=1e-3, atol=0)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected).norm() < 1e-3 * expected.norm()
    return run, gpu_peak_bytes(run) if device == "cuda" else peak_bytes(case, contender)


@pytest.mark.benchmark(max_time=0.3, min_rounds=2)
@pytest.mark.parametrize("contender", [*CONTENDERS, "empty"])
@pytest.mark.parametrize("lap", range(LAPS))
@pytest.mark.parametrize("case", CASES)
def test_speed(benchmark, case, lap, contender, device):
    run, peak = checked_pass(case, contender, device)
    benchmark.group = case
    benchmark.extra_info.update(contender=contender, peak_bytes=peak)
    benchmark(run)


@pytest.mark.benchmark(max_time=0.3, min_rounds=2)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("lap", range(LAPS))
def test_matrix_product(benchmark, lap, dtype, device):
    a, b, out = torch.randn(3, 1024, 1024, dtype=getattr(torch, dtype), device=device)
    benchmark.group = "ceilings"
    benchmark.extra_info.update(contender=dtype, flops=2 * 1024**3)
    assert benchmark(lambda: torch.mm(a, b, out=out)[0, 0].item()) != 0


def test_a_million_rows(benchmark):
    inputs = MILLION.inputs()
    benchmark.group = "million"
    benchmark.extra_info.update(
        contender="native",
        peak_bytes=peak_bytes("million", "native"),
        input_bytes=sum(tensor.nbytes for tensor in inputs[1:]),
    )
    loss, _ = benchmark.pedantic(one_pass("native", inputs), rounds=3, warmup_rounds=1)
    assert 0 < loss < 1e-3
