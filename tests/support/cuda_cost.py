"""Counts on the host runner what a GPU would do in one forward and backward pass."""

import json
import sys
from pathlib import Path

import torch

import cases
from support.cuda_host import on_the_host

CASES = {name: cases.CASES[name] for name in ("step", "text", "wide", "large")} | {
    f"tall-{rows}": cases.Case(current=0, replay=rows, width=64, tasks=1) for rows in (4096, 16384)
}


def count(case):
    inputs = case.inputs()
    with on_the_host("forward") as stream:
        torch.autograd.grad(cases.native(*inputs), [z for z in inputs[:2] if z is not None])
    launches = stream.launches
    heaviest = max(launches, key=lambda launch: launch.multiply_adds)
    return {
        "launches": len(launches),
        "barriers": sum(launch.barriers for launch in launches),
        "multiply_adds": sum(launch.multiply_adds for launch in launches),
        "scratch_bytes": stream.scratch_bytes,
        "heaviest_launch": {
            field: getattr(heaviest, field)
            for field in ("kernel", "multiply_adds", "blocks", "busy_blocks")
        },
    }


def table_row(name, cost):
    heaviest = cost["heaviest_launch"]
    return (
        f"| {name} | {cost['launches']} | {cost['barriers']:,} "
        f"| {cost['multiply_adds'] / 1e6:,.1f} "
        f"| {heaviest['kernel']} | {heaviest['busy_blocks']} of {heaviest['blocks']} |"
    )


if __name__ == "__main__":
    costs = {name: count(case) for name, case in CASES.items()}
    Path(sys.argv[1]).write_text(json.dumps(costs, indent=2) + "\n")
    counts = "launches | barriers | multiply-adds, millions"
    print(f"| case | {counts} | heaviest launch | its busy blocks |", 6 * "| --- " + "|", sep="\n")
    print(*(table_row(name, cost) for name, cost in costs.items()), sep="\n")
