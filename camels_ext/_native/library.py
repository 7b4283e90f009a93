"""Loads the compiled libraries, and remembers why one could not be."""

import json
import os
from pathlib import Path
from typing import Any

import torch

_PACKAGE = Path(__file__).parents[1]
_CPU_ISAS = ("avx512", "avx2", "portable")
CPU_HAS_BFLOAT16 = any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "avx512_bf16")))
_REINSTALL = "reinstall camels-ext with `pip install --no-build-isolation --no-cache-dir`."


def _read_build_info() -> dict[str, Any]:
    try:
        return dict(json.loads((_PACKAGE / "_build_info.json").read_text()))
    except (OSError, ValueError):
        return {}


BUILD_INFO = _read_build_info()


def path(name: str) -> Path | None:
    return next(_PACKAGE.glob(f"_{name}.*so"), None)


def _load(name: str, cure: str) -> str | None:
    library = path(name)
    if library is None:
        cause = BUILD_INFO.get(name, {}).get("failure", "the library is missing")
        return f"the {name.upper()} kernels were not built ({cause}). {cure}"
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        return f"the {name.upper()} kernels did not load ({error.__cause__ or error}). {cure}"
    return None


def _load_cpu() -> str | None:
    failure = _load("cpu", f"Install GCC or Clang, then {_REINSTALL}")
    wanted = os.environ.get("CAMELS_CPU_ISA")
    if failure is None and wanted and wanted != torch.ops.camels_ext.select_cpu_isa(wanted):
        fault = "this processor cannot run" if wanted in _CPU_ISAS else f"is not in {_CPU_ISAS}"
        return f"CAMELS_CPU_ISA is {wanted!r}, which {fault}. Unset it."
    return failure


def _load_cuda() -> str | None:
    running, built = torch.version.cuda, BUILD_INFO.get("cuda", {}).get("cuda")
    if running is None:
        return f"torch {torch.__version__} has no CUDA. Install a CUDA build, then {_REINSTALL}"
    major = running.split(".")[0]
    cure = f"Put the nvcc of a CUDA {major} toolkit on PATH (or set CUDA_HOME), then {_REINSTALL}"
    if built is not None and built.split(".")[0] != major:
        return f"the CUDA kernels were built for CUDA {built}, but torch has {running}. {cure}"
    return _load("cuda", cure)


# None where the kernels are loaded, else a sentence with the cause and the cure. Loading the CUDA
# library does not start CUDA, so processes can still fork after the import.
PROBLEMS: dict[str, str | None] = {"cpu": _load_cpu()}
PROBLEMS["cuda"] = PROBLEMS["cpu"] or _load_cuda()

_GPU_PROBLEMS: dict[int | None, str | None] = {}


def _family(capability: tuple[int, int]) -> int:
    """The major version, except that CUDA 12.9's 10.1 stands apart. It was renamed 11.0."""
    return 11 if capability == (10, 1) else capability[0]


def _runs_on(target: str, card: tuple[int, int]) -> bool:
    """``target`` is one of nvcc's, such as sm_80, compute_90a or sm_100f."""
    kind, number = target.rstrip("af").split("_")
    built = divmod(int(number), 10)
    if target.endswith("a"):  # architecture-specific, as machine code and as PTX
        return card == built
    if target.endswith("f"):  # family-specific, likewise
        return card >= built and _family(card) == _family(built)
    # Machine code runs on later cards of its generation, and PTX on all later cards.
    return card >= built and (kind == "compute" or card[0] == built[0])


def _gpu_problem(major: int, minor: int) -> str | None:
    targets: list[str] = BUILD_INFO["cuda"]["targets"]
    if any(_runs_on(target, (major, minor)) for target in targets):
        return None
    return (
        f"the CUDA kernels were built for {', '.join(targets)}, but this GPU is sm_{major}{minor}. "
        f"Set TORCH_CUDA_ARCH_LIST={major}.{minor}, then {_REINSTALL}"
    )


def problem(device: torch.device) -> str | None:
    """Why the kernels cannot serve tensors on a device that exists."""
    if device.type not in PROBLEMS:
        return f"there are no kernels for {device.type} tensors."
    if device.type == "cpu" or PROBLEMS["cuda"] is not None:
        return PROBLEMS[device.type]
    if torch.compiler.is_compiling() or device.index not in _GPU_PROBLEMS:
        found = _gpu_problem(*torch.cuda.get_device_capability(device))
        if torch.compiler.is_compiling():
            return found
        _GPU_PROBLEMS[device.index] = found
    return _GPU_PROBLEMS[device.index]
