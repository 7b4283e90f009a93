"""The terms on tokens, forward plus backward. Nothing here fails for being slow."""

import functools

import torch

from peak_memory import cpu_peak_bytes, gpu_peak_bytes
from token_cases import CONTENDERS, TOKEN_CASES, token_pass
from turns import take_turn


@functools.lru_cache(maxsize=1)
def inputs_and_expected(name, device):
    """Expected is the formula, in float32."""
    case = TOKEN_CASES[name]
    inputs = case.inputs(device)
    loss, gradient = token_pass(case, "eager", (*(z.float() for z in inputs[:2]), *inputs[2:]))()
    return inputs, loss.item(), gradient


@functools.lru_cache(maxsize=len(CONTENDERS) + 1)
def warm_pass(name, contender, device):
    """The pass, and its peak memory beyond the inputs and the gradient."""
    inputs = inputs_and_expected(name, device)[0]
    run = token_pass(TOKEN_CASES[name], contender, inputs)
    run()
    peak = gpu_peak_bytes(run) if device == "cuda" else cpu_peak_bytes(name).get(contender)
    return run, None if peak is None else max(peak - inputs[0].nbytes, 0)


def test_tokens(benchmark, token_case, lap, token_contender, device):
    run, peak = warm_pass(token_case, token_contender, device)
    benchmark.group = token_case
    benchmark.extra_info.update(contender=token_contender, peak_bytes=peak)
    result = take_turn(benchmark, run, device)
    inputs, expected_loss, expected = inputs_and_expected(token_case, device)
    if token_contender == "floor":
        assert result.shape == expected.shape
        return
    loss, gradient = result
    tolerance = 1e-3
    if inputs[0].dtype == torch.bfloat16:
        tolerance = 1e-2 if token_contender == "native" else 0.1
    assert abs(loss.item() - expected_loss) < tolerance * expected_loss
    assert (gradient - expected).norm() < tolerance * expected.norm()
