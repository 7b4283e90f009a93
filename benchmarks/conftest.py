"""Ends the run with the table that docs/benchmarks.md shows."""

import statistics
from collections import defaultdict

import pytest
import torch

from camels_ext.backends import native_status
from cases import CASES, CONTENDERS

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


def _show_floors(terminal, rates):
    """A floor is an empty operator's time, plus the case's products at torch's best rate."""
    terminal.section(f"floors, ms ({rates[0] / 1e9:.0f} and {rates[1] / 1e9:.0f} GFLOP/s)")
    terminal.line("| case | empty operator | products | native over floor | best peer over floor |")
    terminal.line("| --- " * 5 + "|")
    for name, case in CASES.items():
        times = {k: statistics.median(v["times"]) for k, v in _results.get(name, {}).items()}
        if times.keys() == {*CONTENDERS, "empty"}:
            products = sum(flops / rate for flops, rate in zip(case.flops(), rates, strict=True))
            floor, best = times["empty"] + products, min(times[peer] for peer in CONTENDERS[1:])
            terminal.line(
                f"| {name} | {1e3 * times['empty']:.3f} | {1e3 * products:.3f} | "
                f"{times['native'] / floor:.1f}x | {best / floor:.1f}x |"
            )


def pytest_terminal_summary(terminalreporter, config):
    kernels = native_status(config.getoption("--device")).detail
    ceilings = _results.pop("ceilings", {})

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
    if len(ceilings) == 2:
        _show_floors(terminalreporter, [c["flops"] / min(c["times"]) for c in ceilings.values()])
    table("peak memory beyond the inputs, MiB", CONTENDERS, lambda row: each(_memory, row))
    for row in _results.get("million", {}).values():
        peak, inputs = row["peak_bytes"], row["input_bytes"]
        if peak is not None:
            terminalreporter.line(f"million: {1 + peak / inputs:.2f}x the inputs, with them")
