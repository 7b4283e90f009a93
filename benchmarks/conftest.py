"""Chooses the contenders for the device, collects their results, and ends with the tables."""

import itertools
from collections import defaultdict

import pytest
import torch

import tables
import token_cases
from camels_ext.backends import native_status
from capture_trials import capture_problems
from cases import ALL_CASES, GRAPHED, MILLION, contenders

# The contenders take turns, so that a slow spell of the machine falls on them all.
LAPS = 5

_results = defaultdict(lambda: defaultdict(tables.Result))  # by case, then by contender
_token_results = defaultdict(lambda: defaultdict(tables.Result))
_rates = defaultdict(float)  # of torch.mm at its best, in FLOP/s, by type
_not_captured = {}


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")
    parser.addoption("--products", choices=["own", "torch"], help="as in sweep.py")


def pytest_configure(config):
    status = native_status(config.getoption("--device"))
    if not status.usable:
        raise pytest.UsageError(f"there are no kernels to time: {status.detail}")
    torch.ops.camels_ext.select_cpu_products(config.getoption("--products") or "")


def pytest_generate_tests(metafunc):
    if "contender" in metafunc.fixturenames:
        device = metafunc.config.getoption("--device")
        turns = [
            (name, lap, contender)
            for name, case in ALL_CASES.items()
            for lap in range(LAPS)
            for contender in contenders(case, device)
        ]
        metafunc.parametrize(("case", "lap", "contender"), turns)
    elif "token_contender" in metafunc.fixturenames:
        turns = itertools.product(
            token_cases.TOKEN_CASES, range(LAPS), (*token_cases.CONTENDERS, "floor")
        )
        metafunc.parametrize(("token_case", "lap", "token_contender"), list(turns))
    elif "lap" in metafunc.fixturenames:
        metafunc.parametrize("lap", range(LAPS))


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["torch"] = torch.__version__
    machine_info["threads"] = torch.get_num_threads()
    machine_info["kernels"] = native_status(config.getoption("--device")).detail


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def not_captured(request):
    """Why, for each selected (case, contender) that a CUDA graph cannot capture."""
    selected = (item.callspec.params for item in request.session.items)
    trials = {(p["case"], p["contender"]) for p in selected if p.get("contender") in GRAPHED}
    # Those that compile take longest, so they start first.
    _not_captured.update(capture_problems(sorted(trials, key=lambda t: "compiled" not in t[1])))
    return _not_captured


@pytest.fixture(autouse=True)
def _collect(benchmark):
    yield
    if benchmark.stats is None:
        return
    info, seconds = benchmark.extra_info, benchmark.stats.stats.data
    if benchmark.group == "ceilings":
        _rates[info["type"]] = max(_rates[info["type"]], info["flops"] / min(seconds))
    else:
        results = _token_results if benchmark.group in token_cases.TOKEN_CASES else _results
        result = results[benchmark.group][info["contender"]]
        result.seconds += seconds
        result.peak_bytes = info["peak_bytes"]


def pytest_terminal_summary(terminalreporter, config):
    device = config.getoption("--device")

    def show(title, lines):
        terminalreporter.section(title)
        for line in lines:
            terminalreporter.line(line)

    if _not_captured:
        reasons = (f"{name} on {case}: {why}" for (case, name), why in _not_captured.items())
        show("not timed, since no CUDA graph could be captured", reasons)
    times = (
        f"median ± half the interquartile range, ms ({native_status(device).detail}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__})"
    )
    if _token_results:
        show(f"tokens: {times}", tables.token_times(_token_results))
        show("tokens: native speed", tables.token_speedups(_token_results, device))
        title = "tokens: peak memory beyond the inputs and the gradient, MiB"
        show(title, tables.memory(_token_results, token_cases.CONTENDERS))
    if not _results:
        return
    show(times, tables.times(_results, device))
    show("native speed", tables.speedups(_results, device))
    if len(_rates) == 2:
        single, double = _rates["float32"], _rates["float64"]
        title = f"floors, ms ({single / 1e9:.0f} and {double / 1e9:.0f} GFLOP/s)"
        show(title, tables.floors(_results, (single, double)))
    show("peak memory beyond the inputs, MiB", tables.memory(_results))
    million = _results.get("million", {}).get("native")
    if million is not None and million.peak_bytes is not None:
        share = 1 + million.peak_bytes / MILLION.input_bytes()
        terminalreporter.line(f"million: {share:.2f}x the inputs, with them")
