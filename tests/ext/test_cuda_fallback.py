"""Choosing a back end for CUDA tensors. Fake tensors stand in for them, so no GPU is needed."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

from camels_ext import _checks
from camels_ext._native import library


def test_without_the_library_the_reference_serves_with_one_warning(monkeypatch):
    monkeypatch.setitem(library.PROBLEMS, "cuda", "the CUDA kernels were not built. Reinstall.")
    with FakeTensorMode(), warnings.catch_warnings(record=True, action="always") as caught:
        z = torch.empty(3, 4, device="cuda")
        assert [_checks.use_native("auto", z) for _ in range(2)] == [False, False]
        with pytest.raises(RuntimeError, match="the CUDA kernels were not built"):
            _checks.use_native("native", z)
    assert len([w for w in caught if "were not built. Reinstall." in str(w.message)]) == 1


@pytest.mark.parametrize(
    ("card", "served"),
    [
        ((7, 5), False),
        ((8, 0), True),
        ((8, 9), True),
        ((9, 0), False),
        ((10, 0), True),
        ((12, 0), True),
    ],
)
def test_a_card_needs_code_that_it_can_run(monkeypatch, card, served):
    monkeypatch.setitem(library.PROBLEMS, "cuda", None)
    monkeypatch.setitem(library.BUILD_INFO, "cuda", {"targets": ["sm_80", "compute_100"]})
    monkeypatch.setattr(library, "_GPU_PROBLEMS", {})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    problem = library.problem(torch.device("cuda:0"))
    assert problem is None if served else f"TORCH_CUDA_ARCH_LIST={card[0]}.{card[1]}" in problem


def test_a_library_for_another_cuda_is_not_loaded(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setitem(library.BUILD_INFO, "cuda", {"cuda": "13.0"})
    assert "built for CUDA 13.0, but torch has 12.8" in library._load_cuda()
