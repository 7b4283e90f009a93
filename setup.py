"""Builds the native kernels. The metadata is in pyproject.toml.

CAMELS_BUILD_CPU=1 makes a failed build an error, and CAMELS_BUILD_CPU=0 skips it. By default a
failure leaves a working install on the reference, and its cause is kept for the run-time warning.
"""

import json
import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020b000000000000"  # torch 2.11


def switch(name: str) -> bool | None:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"{name} must be 0 or 1, got {value!r}")
    return None if value == "" else value == "1"


def sources(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc").glob(pattern))


def cpu_extension() -> Extension:
    return CppExtension(
        "camels_ext._cpu",
        ["csrc/register_cpu.cpp", *sources("cpu/*.cpp")],
        depends=sources("**/*.h"),
        extra_compile_args=[
            STABLE_ABI,
            "-O3",
            "-g0",
            "-ffp-contract=fast",
            "-fno-math-errno",
            "-fvisibility=hidden",
            "-Wno-psabi",
        ],
        py_limited_api=True,
        optional=True,
    )


class BuildWherePossible(BuildExtension):
    def build_extensions(self) -> None:
        (extension,) = self.extensions
        wanted = switch("CAMELS_BUILD_CPU")
        library = Path(self.get_ext_fullpath(extension.name))
        library.unlink(missing_ok=True)
        self.failures: dict[str, str] = {}
        if wanted is False:
            self.failures["cpu"] = "CAMELS_BUILD_CPU=0 was set"
            return
        extension.optional = False
        try:
            super().build_extensions()
        except Exception as error:
            if wanted:
                raise
            self.failures["cpu"] = (str(error).splitlines() or [repr(error)])[0]
            print(f"warning: the CPU kernels were not built: {error}", file=sys.stderr)
        extension.optional = True

    def run(self) -> None:
        super().run()
        library = Path(self.get_ext_fullpath("camels_ext._cpu"))
        if self.failures:
            library.unlink(missing_ok=True)  # one that an earlier build left in place
        library.parent.mkdir(parents=True, exist_ok=True)
        library.with_name("_build_info.json").write_text(json.dumps({"not_built": self.failures}))


setup(
    ext_modules=[cpu_extension()],
    cmdclass={"build_ext": BuildWherePossible},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
