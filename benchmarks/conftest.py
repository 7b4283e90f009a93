"""Ends the run with the table that docs/benchmarks.md shows."""

from collections import defaultdict

import pytest
import torch

from camels_ext.backends import native_status
from cases import CONTENDERS

_results = defaultdict(dict)


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["torch"] = torch.__version__
    machine_info["threads"] = torch.get_num_threads()
    machine_info["kernels"] = native_status().detail


@pytest.fixture(autouse=True)
def _collect(benchmark):
    yield
    if benchmark.stats is not None:
        _results[benchmark.group][benchmark.extra_info["contender"]] = benchmark


def _time(benchmark):
    stats = benchmark.stats.stats
    return f"{stats.median * 1e3:.3g} ± {stats.iqr * 1e3 / 2:.1g}"


def _memory(benchmark):
    peak = benchmark.extra_info["peak_bytes"]
    return "" if peak is None else f"{peak / 2**20:.1f}"


def _speedup(row, peers):
    times = [row[name].stats.stats.median for name in peers if name in row]
    return (
        f"{min(times) / row['native'].stats.stats.median:.1f}x" if times and "native" in row else ""
    )


def pytest_terminal_summary(terminalreporter):
    def table(title, headings, cells):
        terminalreporter.section(title)
        rows = [[case, *cells(row)] for case, row in _results.items()]
        for row in [["case", *headings], ["---"] * (len(headings) + 1), *rows]:
            terminalreporter.line(f"| {' | '.join(row)} |")

    def each(show, row):
        return [show(row[name]) if name in row else "" for name in CONTENDERS]

    table(
        f"median ± half the interquartile range, ms ({native_status().detail}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__})",
        [*CONTENDERS, "over eager", "over the best under autograd", "over the best"],
        lambda row: (
            each(_time, row)
            + [_speedup(row, peers) for peers in (["eager"], CONTENDERS[1:-1], CONTENDERS[1:])]
        ),
    )
    table("peak memory beyond the inputs, MiB", CONTENDERS, lambda row: each(_memory, row))
    for row in _results.get("million", {}).values():
        peak, inputs = row.extra_info["peak_bytes"], row.extra_info["input_bytes"]
        if peak is not None:
            terminalreporter.line(f"million: {1 + peak / inputs:.2f}x the inputs, with them")
