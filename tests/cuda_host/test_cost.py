"""The counts of `make cuda-cost`. They are exact, so no timing enters."""

import functools
from pathlib import Path

import pytest

from support import cuda_cost

pytestmark = [pytest.mark.native, pytest.mark.cuda_host]


@functools.cache
def cost(case):
    return cuda_cost.count(cuda_cost.CASES[case])


@pytest.mark.parametrize(("case", "most"), [("step", 4), ("wide", 24)])
def test_few_launches(case, most):
    assert cost(case)["launches"] <= most


@pytest.mark.parametrize("count", ["launches", "barriers", "multiply_adds", "scratch_bytes"])
def test_a_tall_task_costs_no_more_than_linearly(count):
    assert 0 < cost("tall-16384")[count] <= 5 * cost("tall-4096")[count]


@pytest.mark.parametrize("case", ["wide", "large", "tall-16384"])
def test_the_heaviest_launch_fills_a_card(case):
    assert cost(case)["heaviest_launch"]["busy_blocks"] >= 128


@pytest.mark.parametrize("case", cuda_cost.CASES)
def test_the_docs_give_these_counts(case):
    page = Path(__file__).parents[2] / "docs" / "cuda.md"
    assert cuda_cost.table_row(case, cost(case)) in page.read_text(encoding="utf-8")
