import pytest
import torch

from camels_ext._native import ops


def test_it_reports_every_back_end(command, expected_backend):
    result = command("doctor")
    lines = dict(line.split(": ", 1) for line in result.output.splitlines()[1:])
    assert result.exit_code == 0
    expected = {"native": "matches the reference", "reference": "not built: the CPU kernels"}
    assert expected[expected_backend] in lines["cpu"]
    if not torch.cuda.is_available():
        assert lines["cuda"].startswith(("not built: ", "built, not usable: "))


@pytest.mark.native
@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_it_fails_kernels_that_are_slightly_wrong(command, monkeypatch, factor):
    scale = ops.scale_gradients
    monkeypatch.setattr(ops, "scale_gradients", lambda by, *rest: scale(factor * by, *rest))
    result = command("doctor")
    assert result.exit_code == 1
    assert "FAILED its check" in result.output
