"""Which cards run the code for nvcc's `a` and `f` targets. This needs no GPU."""

import pytest

from camels_ext._native import library

CARDS = [(8, 9), (9, 0), (10, 0), (10, 1), (10, 3), (11, 0), (12, 0), (12, 1)]


@pytest.mark.parametrize("kind", ["sm", "compute"])
@pytest.mark.parametrize(
    ("version", "served"),
    [
        ("90a", [(9, 0)]),
        ("100a", [(10, 0)]),
        ("120a", [(12, 0)]),
        ("100f", [(10, 0), (10, 3)]),
        ("103f", [(10, 3)]),
        ("120f", [(12, 0), (12, 1)]),
    ],
)
def test_code_for_one_architecture_or_family_runs_on_no_other(monkeypatch, kind, version, served):
    monkeypatch.setitem(library.BUILD_INFO, "cuda", {"targets": [f"{kind}_{version}"]})
    assert [card for card in CARDS if library._gpu_problem(*card) is None] == served
