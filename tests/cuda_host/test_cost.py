"""The counts of `make cuda-cost`. They are exact, so no timing enters."""

import functools
from pathlib import Path

import pytest

from support import cuda_cost

pytestmark = [pytest.mark.native, pytest.mark.cuda_host]
PAGE = Path(__file__).parents[2] / "docs" / "cuda.md"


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
    assert cuda_cost.table_row(case, cost(case)) in PAGE.read_text(encoding="utf-8")


@pytest.mark.parametrize("case", ["patches", "patches-bf16", "teacher-bf16", "anchor-bf16"])
def test_the_docs_give_the_launches_on_tokens(case):
    counts = cuda_cost.count_tokens(cuda_cost.TOKEN_CASES[case])
    assert cuda_cost.token_table_row(case, counts) in PAGE.read_text(encoding="utf-8")
