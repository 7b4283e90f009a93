"""The most memory that one pass adds: to the process (Linux with glibc only), or on a GPU."""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from cases import CASES, MILLION, one_pass

_M_MMAP_THRESHOLD = -3


def _status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def _measure(case: str, contender: str) -> int:
    # Resident memory, as torch's profiler would miss the kernels' own scratch. Each block gets its
    # own mapping, so that freed ones leave at once and none is reused from the warm-up.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 4096)
    run = one_pass(contender, (CASES | {"million": MILLION})[case].inputs())
    run()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    result = run()
    peak = _status_bytes("VmHWM")
    del result
    return peak - before


def peak_bytes(case: str, contender: str) -> int | None:
    """Measured in a process of its own, since that changes how the allocator behaves."""
    if not Path("/proc/self/clear_refs").exists():
        return None
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    command = [sys.executable, __file__, case, contender]
    return int(subprocess.check_output(command, env=environment))


def gpu_peak_bytes(run: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


if __name__ == "__main__":
    print(_measure(*sys.argv[1:]))
