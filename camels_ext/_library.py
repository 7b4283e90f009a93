"""Loads the compiled libraries, and remembers why one could not be."""

import json
import os
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parent
_CPU_ISAS = ("avx512", "avx2", "portable")


def _why_not_built(name: str) -> str:
    try:
        return str(json.loads((_PACKAGE / "_build_info.json").read_text())["not_built"][name])
    except (OSError, ValueError, KeyError):
        return "the library is missing"


def _load_cpu() -> str | None:
    cure = "Install GCC or Clang, then reinstall camels-ext with `pip install --no-cache-dir`."
    library = next(_PACKAGE.glob("_cpu.*so"), None)
    if library is None:
        return f"the CPU kernels were not built ({_why_not_built('cpu')}). {cure}"
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        return f"the CPU kernels did not load ({error.__cause__ or error}). {cure}"
    wanted = os.environ.get("CAMELS_CPU_ISA")
    if wanted and wanted != torch.ops.camels_ext.select_cpu_isa(wanted):
        fault = "this processor cannot run" if wanted in _CPU_ISAS else f"is not in {_CPU_ISAS}"
        return f"CAMELS_CPU_ISA is {wanted!r}, which {fault}. Unset it."
    return None


# By device type: None where the kernels are ready, else a sentence with the cause and the cure.
PROBLEMS: dict[str, str | None] = {"cpu": _load_cpu()}


def problem(device_type: str) -> str | None:
    if device_type in PROBLEMS:
        return PROBLEMS[device_type]
    return f"there are no kernels for {device_type} tensors."
