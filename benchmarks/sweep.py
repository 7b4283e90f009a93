"""The native path beside the fastest peer, over sizes, types and threads. It draws one plot."""

import argparse
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from cases import Case, one_pass

ROWS, WIDTHS, TASKS = (8, 64, 512, 4096, 65536), (16, 128, 512, 2048), (1, 10, 100)
TYPES, THREADS = ("float32", "bfloat16"), (1, 2)
_SECONDS_PER_POINT, _MOST_LAPS = 0.3, 50


def cases() -> Iterator[Case]:
    for rows, width, tasks in itertools.product(ROWS, WIDTHS, TASKS):
        # With this many rows, ten tasks take the same path as one, and a minute.
        if tasks <= rows and not (rows == ROWS[-1] and width >= 512 and tasks == 10):
            # Where the rows would span everything, the orthogonality term is a constant.
            yield Case(2 * rows if rows < width else 0, rows, width, tasks)


def contenders(case: Case) -> list[str]:
    """Peers are left out at the sizes where `make bench` shows them to be far behind."""
    always = ["native", "by_hand", *(["cholesky"] if case.current else [])]
    if case.replay <= 512:
        return [*always, "blocks", "eager", "compiled-dynamic"]
    return [*always, *(["blocks"] if sum(case.flops()) < 1e10 else [])]


def best_times(case: Case, dtype: str) -> dict[str, float]:
    inputs = case.inputs(dtype=getattr(torch, dtype))
    runs = {name: one_pass(name, inputs) for name in contenders(case)}
    if sum(case.flops()) < 1e10:
        for run in runs.values():
            run()
    best, started = dict.fromkeys(runs, float("inf")), time.perf_counter()
    for lap in range(_MOST_LAPS):
        for name, run in runs.items():
            before = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - before)
        spent = time.perf_counter() - started
        if spent > _SECONDS_PER_POINT and (lap >= 2 or spent > 5 * _SECONDS_PER_POINT):
            break
    return best


def measure() -> Iterator[dict[str, Any]]:
    for threads, dtype in itertools.product(THREADS, TYPES):
        torch.set_num_threads(threads)
        torch.compiler.reset()
        for case in cases():
            times = best_times(case, dtype)
            speedup = min(t for name, t in times.items() if name != "native") / times["native"]
            point = vars(case) | {"threads": threads, "type": dtype, "speedup": speedup}
            print(json.dumps(point), flush=True)
            yield point | {"seconds": times}


def plot(points: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(11, 3.4), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(THREADS) * len(TYPES), sharey=True)
    for axes, (threads, dtype) in zip(panels, itertools.product(THREADS, TYPES), strict=True):
        for (colour, width), (tasks, style) in itertools.product(
            enumerate(WIDTHS), zip(TASKS, ("o-", "s--", "^:"), strict=True)
        ):
            wanted = {"threads": threads, "type": dtype, "width": width, "tasks": tasks}
            own = [point for point in points if wanted.items() <= point.items()]
            label = f"D = {width}, {tasks} task{'s' * (tasks > 1)}" if axes is panels[0] else None
            x, y = [point["replay"] for point in own], [point["speedup"] for point in own]
            axes.loglog(x, y, style, color=f"C{colour}", markersize=3, linewidth=1, label=label)
        axes.axhline(1, color="black", linewidth=1)
        axes.set(title=f"{dtype}, {threads} thread{'s' * (threads > 1)}", xlabel="replay rows")
        axes.set_xticks(ROWS, map(str, ROWS))
        axes.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5x", "1x", "2x", "4x", "8x", "16x"])
        axes.yaxis.set_minor_formatter(NullFormatter())
    panels[0].set_ylabel("speed over the fastest peer")
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path, help="a PNG file; the timings go beside it, as JSON")
    parser.add_argument(
        "--products",
        choices=["own", "torch"],
        help="who multiplies large matrices; by default, as the kernels choose for this processor",
    )
    options = parser.parse_args()
    out = options.plot
    torch.ops.camels_ext.select_cpu_products(options.products or "")
    measured = list(measure())
    out.with_suffix(".json").write_text(json.dumps(measured))
    plot(measured).savefig(out)
