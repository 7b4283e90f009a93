"""Ends the run with the table that docs/benchmarks.md shows."""

import statistics
from collections import defaultdict

import pytest
import torch

from camels_ext.backends import native_status
from cases import CONTENDERS

_results = defaultdict(dict)  # case -> contender -> its times from all laps, and its extra_info


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["torch"] = torch.__version__
    machine_info["threads"] = torch.get_num_threads()
    machine_info["kernels"] = native_status(config.getoption("--device")).detail


@pytest.fixture(autouse=True)
def _collect(benchmark):
    yield
    if benchmark.stats is not None:
        info = benchmark.extra_info
        result = _results[benchmark.group].setdefault(info["contender"], {"times": [], **info})
        result["times"] += benchmark.stats.stats.data


def _time(result):
    low, median, high = (1e3 * t for t in statistics.quantiles(result["times"]))
    return f"{median:.3g} ± {(high - low) / 2:.2g}"


def _memory(result):
    return "" if result["peak_bytes"] is None else f"{result['peak_bytes'] / 2**20:.1f}"


def _speedup(row, peers):
    medians = {name: statistics.median(result["times"]) for name, result in row.items()}
    times = [medians[name] for name in peers if name in row]
    return f"{min(times) / medians['native']:.1f}x" if times and "native" in row else ""


def pytest_terminal_summary(terminalreporter, config):
    kernels = native_status(config.getoption("--device")).detail

    def table(title, headings, cells):
        terminalreporter.section(title)
        rows = [[case, *cells(row)] for case, row in _results.items()]
        for row in [["case", *headings], ["---"] * (len(headings) + 1), *rows]:
            terminalreporter.line(f"| {' | '.join(row)} |")

    def each(show, row):
        return [show(row[name]) if name in row else "" for name in CONTENDERS]

    table(
        f"median ± half the interquartile range, ms ({kernels}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__})",
        [*CONTENDERS, "over eager", "over the best under autograd", "over the best"],
        lambda row: (
            each(_time, row)
            + [_speedup(row, peers) for peers in (["eager"], CONTENDERS[1:-1], CONTENDERS[1:])]
        ),
    )
    table("peak memory beyond the inputs, MiB", CONTENDERS, lambda row: each(_memory, row))
    for row in _results.get("million", {}).values():
        peak, inputs = row["peak_bytes"], row["input_bytes"]
        if peak is not None:
            terminalreporter.line(f"million: {1 + peak / inputs:.2f}x the inputs, with them")
