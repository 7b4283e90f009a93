"""What `Rehearsal` costs: a step beside replay written by hand, and `end_task` as it grows.

The memory figures need Linux.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from by_hand import ReplayByHand
from camels_ext.rehearsal import Rehearsal
from own_loop_work import ConvNet
from peak_memory import status_bytes

METHODS = "er", "camels", "camels-plus"


def _mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 128)
    )


# The encoder, a batch of inputs, and the steps in a lap.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Tensor], int]] = {
    "MLP, 784-400-400-128": (_mlp, lambda: torch.rand(32, 784), 300),
    "four convolutions": (ConvNet, lambda: torch.randint(256, (32, 3, 32, 32)).byte(), 40),
}


def _lap(network: str, method: Any) -> Callable[[], float]:
    make_encoder, make_inputs, steps = NETWORKS[network]
    encoder, head = make_encoder(), nn.Linear(128, 10)
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 1e-4, fused=True)
    first = [(make_inputs(), torch.randint(5, (32,))) for _ in range(16)]
    learner: Any = ReplayByHand(encoder, head, 500)
    if method is None:
        for x, y in first:
            learner._offer([x, y])
    else:
        learner = Rehearsal(encoder, F.cross_entropy, 500, head=head, method=method)
        learner.end_task(first)

    def lap() -> float:
        batches = [(make_inputs(), torch.randint(5, 10, (32,))) for _ in range(steps)]
        started = time.perf_counter()
        for x, y in batches:
            optimizer.zero_grad()
            learner.observe(x, y).backward()
            optimizer.step()
        return (time.perf_counter() - started) / steps

    return lap


def steps() -> None:
    print(f"| network | by hand, ms | {' | '.join(METHODS)} |\n" + "| --- " * 5 + "|")
    for network in NETWORKS:
        laps = [_lap(network, method) for method in (None, *METHODS)]
        rounds = [[lap() for lap in laps] for _ in range(10)][1:]
        ratios = (statistics.median(r[i] / r[0] for r in rounds) for i in range(1, len(laps)))
        own = 1000 * statistics.median(r[0] for r in rounds)
        print(f"| {network} | {own:.1f} | {' | '.join(f'{r:.2f}x' for r in ratios)} |", flush=True)


def _three_tasks(method: Any, capacity: int) -> str:
    """Each has twice the capacity in samples of 3,072 bytes, and passes through `end_task`."""
    encoder = nn.Linear(768, 64)

    def run(size: int) -> tuple[Rehearsal, float]:
        rehearsal, seconds = Rehearsal(encoder, F.cross_entropy, size, method=method), []
        x = torch.rand(128, 768)
        for task in range(3):
            data = ((x + step, 2 * task + torch.arange(128) % 2) for step in range(size // 64))
            started = time.perf_counter()
            rehearsal.end_task(data)
            seconds.append(time.perf_counter() - started)
        return rehearsal, max(seconds)

    run(128)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    rehearsal, seconds = run(capacity)
    peak = status_bytes("VmHWM") - before
    size = sum(part.nbytes for part in rehearsal.memory.sample(1)) * len(rehearsal.memory)
    return f"{seconds:.2f} | {size / 2**20:,.0f} | {peak / 2**20:,.0f} | {peak / size:.2f}x"


def task_ends() -> None:
    print(
        "| method | capacity | slowest end_task, s | memory, MiB | peak, MiB | peak over memory |"
    )
    print("| --- " * 6 + "|")
    for method in METHODS[1:]:
        for capacity in (6_000, 60_000, 600_000):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                cells = pool.apply(_three_tasks, (method, capacity))
            print(f"| {method} | {capacity:,} | {cells} |", flush=True)


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    steps()
    task_ends()
