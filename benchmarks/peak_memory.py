"""The most memory that one pass adds: to the process (Linux with glibc only), or on a GPU."""

import ctypes
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import token_cases
from cases import ALL_CASES, CONTENDERS, contenders, one_pass
from own_process import run_script
from token_cases import TOKEN_CASES, token_pass

_M_MMAP_THRESHOLD = -3


def status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def _passes(case: str) -> Iterator[tuple[str, Callable[[], object]]]:
    if case in TOKEN_CASES:
        tokens = TOKEN_CASES[case].inputs()
        for contender in token_cases.CONTENDERS:
            yield contender, token_pass(TOKEN_CASES[case], contender, tokens)
        return
    rows = ALL_CASES[case].inputs()
    for contender in contenders(ALL_CASES[case], "cpu"):
        if contender in CONTENDERS:
            yield contender, one_pass(contender, rows)


def _measure(case: str) -> dict[str, int]:
    # Resident memory, as torch's profiler would miss the kernels' own scratch. Each block gets its
    # own mapping, so that freed ones leave at once and none is reused from the warm-up.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 4096)
    peaks = {}
    for contender, run in _passes(case):
        run()
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = status_bytes("VmRSS")
        result = run()
        peaks[contender] = status_bytes("VmHWM") - before
        del result
    return peaks


@functools.cache
def cpu_peak_bytes(case: str) -> dict[str, int]:
    """By contender. Measured in a process of its own, since it changes how malloc behaves."""
    if not Path("/proc/self/clear_refs").exists():
        return {}
    done = run_script(__file__, case)
    if done.returncode != 0:
        raise RuntimeError(f"measuring the memory of {case} failed:\n{done.stderr}")
    return dict(json.loads(done.stdout))


def gpu_peak_bytes(run: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
