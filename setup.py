"""Builds the native kernels. The metadata is in pyproject.toml.

By default a library that cannot be built is left out, the install succeeds, and the cause is kept
for the run-time warning. CAMELS_BUILD_CPU and CAMELS_BUILD_CUDA force each on (1) or off (0).
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

CXX_FLAGS = [
    "-DTORCH_TARGET_VERSION=0x020b000000000000",  # the stable ABI of torch 2.11
    "-O3",
    "-g0",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wno-psabi",
]


def switch(name: str) -> bool | None:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"{name} must be 0 or 1, got {value!r}")
    return None if value == "" else value == "1"


def sources(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc").glob(pattern))


def cpu_extension() -> tuple[Extension, dict[str, Any]]:
    extension = cpp_extension.CppExtension(
        "camels_ext._cpu",
        ["csrc/register_cpu.cpp", *sources("cpu/*.cpp")],
        extra_compile_args=list(CXX_FLAGS),
        py_limited_api=True,
    )
    return extension, {}


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def find_toolkit() -> Path:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home is None and (nvcc := shutil.which("nvcc")):
        # Ask nvcc where it lives: the one on PATH may be a link or a wrapper script.
        found = re.search(r"_HERE_=(.*)", output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))
        home = str(Path(found[1] if found else nvcc).resolve().parent)
    toolkit = Path(home or "/usr/local/cuda")
    if not (toolkit / "bin" / "nvcc").exists():
        raise RuntimeError(f"no CUDA toolkit was found: {toolkit} has no bin/nvcc")
    return toolkit


def portable_architectures(nvcc: Path) -> str:
    """One for each generation that both torch and nvcc support, and PTX for later ones."""
    targets = set(output_of(nvcc, "--list-gpu-code").split())
    targets &= set((torch._C._cuda_getArchFlags() or "").split())
    numbers = sorted((int(name[3:]) for name in targets if name[3:].isdigit()), reverse=True)
    oldest_minor = dict(divmod(number, 10) for number in numbers)
    return ";".join(f"{major}.{minor}" for major, minor in sorted(oldest_minor.items())) + "+PTX"


def cuda_extension() -> tuple[Extension, dict[str, Any]]:
    wanted = torch.version.cuda
    if wanted is None:
        raise RuntimeError(f"torch {torch.__version__}, which built it, has no CUDA")
    toolkit = find_toolkit()
    nvcc = toolkit / "bin" / "nvcc"
    (release,) = re.findall(r"release (\d+\.\d+)", output_of(nvcc, "--version"))
    if release.split(".")[0] != wanted.split(".")[0]:
        raise RuntimeError(f"the toolkit in {toolkit} is CUDA {release}, but torch had {wanted}")
    cpp_extension.CUDA_HOME = str(toolkit)
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        os.environ["TORCH_CUDA_ARCH_LIST"] = portable_architectures(nvcc)
    architectures = cpp_extension._get_cuda_arch_flags()
    extension = cpp_extension.CUDAExtension(
        "camels_ext._cuda",
        ["csrc/register_cuda.cpp", *sources("cuda/*.cu")],
        extra_compile_args={
            "cxx": [*CXX_FLAGS, "-DUSE_CUDA"],
            "nvcc": [
                "-O3",
                "--threads=0",
                "-lineinfo",
                "-Xptxas=-v",
                "-Xcompiler=-fvisibility=hidden",
                *architectures,
            ],
        },
        py_limited_api=True,
    )
    return extension, {
        "cuda": wanted,
        "targets": [flag.split(",code=")[1] for flag in architectures],
    }


LIBRARIES: dict[str, Callable[[], tuple[Extension, dict[str, Any]]]] = {
    "cpu": cpu_extension,
    "cuda": cuda_extension,
}


class BuildWherePossible(cpp_extension.BuildExtension):
    extensions: list[Extension]

    def build_extensions(self) -> None:
        self.force = True  # setuptools alone sees no change in a header or in the flags
        # One at a time: torch's checks of the CUDA toolkit would fail the CPU library too.
        declared = self.extensions
        self.outcomes: dict[str, dict[str, Any]] = {}
        for name in LIBRARIES:
            variable = f"CAMELS_BUILD_{name.upper()}"
            wanted = switch(variable)
            try:
                if wanted is False:
                    raise RuntimeError(f"{variable}=0 was set")
                self.outcomes[name] = self.build_library(name)
            except Exception as error:
                if wanted:
                    raise SystemExit(
                        f"error: {variable}=1, but the build failed: {error}"
                    ) from error
                print(f"warning: the {name} kernels were not built: {error}", file=sys.stderr)
                self.outcomes[name] = {"failure": (str(error) or repr(error)).splitlines()[0]}
                self.library_path(name).unlink(missing_ok=True)
        self.extensions = declared

    def build_library(self, name: str) -> dict[str, Any]:
        if name == "cuda" and "failure" in self.outcomes["cpu"]:
            raise RuntimeError("they need the CPU library")
        extension, facts = LIBRARIES[name]()
        extension._needs_stub = False  # which setuptools sets on the extensions that it is told of
        self.extensions = [extension]
        super().build_extensions()
        return facts

    def library_path(self, name: str) -> Path:
        return Path(self.get_ext_fullpath(f"camels_ext._{name}"))

    def run(self) -> None:
        super().run()
        for name, outcome in self.outcomes.items():
            if "failure" in outcome:
                self.library_path(name).unlink(missing_ok=True)  # from an earlier in-place build
        package = self.library_path("cpu").parent
        package.mkdir(parents=True, exist_ok=True)
        (package / "_build_info.json").write_text(json.dumps(self.outcomes))


setup(
    # Only names: describing a library can fail, so that is left to the build.
    ext_modules=[
        Extension(f"camels_ext._{name}", [], py_limited_api=True, optional=True)
        for name in LIBRARIES
    ],
    cmdclass={"build_ext": BuildWherePossible},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
