"""Counts on the host runner what a GPU would do in one forward and backward pass."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import cases
from camels_ext._native import gram, ops
from support.cuda_host import OPERATORS, on_the_host
from token_cases import TOKEN_CASES, token_pass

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


class TorchsLaunches(TorchDispatchMode):
    """Takes each of torch's operations for one launch, unless it only views or allocates."""

    def __init__(self):
        super().__init__()
        self.products = self.others = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.name():
            is_product = "bmm" in operator.name()
            self.products += is_product
            self.others += not is_product
        return operator(*args, **kwargs or {})


def _uncounted(function):
    def call(*arguments, **options):
        with _disable_current_modes():
            return function(*arguments, **options)

    return call


def count_tokens(case):
    run = token_pass(case, "native", case.inputs())
    with on_the_host("forward") as stream, pytest.MonkeyPatch.context() as patch:
        for name in OPERATORS:
            patch.setattr(ops, name, _uncounted(getattr(ops, name)))
        patch.setattr(gram, "sample_sums", gram._sample_sums)  # an operator would hide its inside
        with TorchsLaunches() as torchs:
            stand_in = _uncounted(torch.bmm)

            def bmm(*arguments, **options):
                torchs.products += 1
                return stand_in(*arguments, **options)

            patch.setattr(torch, "bmm", bmm)
            run()
    return {"kernels": len(stream.launches), "products": torchs.products, "others": torchs.others}


def token_table_row(name, cost):
    return f"| {name} | {sum(cost.values())} | {' | '.join(map(str, cost.values()))} |"


if __name__ == "__main__":
    costs = {name: count(case) for name, case in CASES.items()}
    token_costs = {name: count_tokens(case) for name, case in TOKEN_CASES.items()}
    Path(sys.argv[1]).write_text(json.dumps(costs | token_costs, indent=2) + "\n")
    counts = "launches | barriers | multiply-adds, millions"
    print(f"| case | {counts} | heaviest launch | its busy blocks |", 6 * "| --- " + "|", sep="\n")
    print(*(table_row(name, cost) for name, cost in costs.items()), sep="\n")
    counts = "our kernels | torch's products | torch's other operations"
    print(f"\n| case | launches | {counts} |", 5 * "| --- " + "|", sep="\n")
    print(*(token_table_row(name, cost) for name, cost in token_costs.items()), sep="\n")
