"""The CUDA library's build. These need nvcc and a CUDA build of torch, but no GPU."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

CHECKOUT = Path(__file__).parents[2]
ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_120"]
PROBE = """
import json, torch
from camels_ext._native import library
names = "camels_loss", "projection_loss", "span_basis", "scale_gradients"
names += "anchor_distances", "anchor_gradient", "unit_factors", "unit_gradient", "gram_change"
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
bound = [has_kernel(f"camels_ext::{name}", "CUDA") for name in names]
print(json.dumps({**library.PROBLEMS, "bound": bound, "info": library.BUILD_INFO}))
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("camels_ext", "csrc", "python"):
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


def python(source, *arguments, **environment):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(
        [sys.executable, *arguments], cwd=source, env=os.environ | environment, **options
    )


def build(source, **environment):
    return python(source, "setup.py", "build_ext", "--inplace", **environment)


def probe(source):
    return json.loads(python(source, "-c", PROBE).stdout.splitlines()[-1])


def spills(log):
    """(kernel, architecture) -> bytes spilled, from what ptxas printed."""
    pattern = r"entry function '(\w+)' for '(\w+)'.*?(\d+) bytes spill stores"
    return {(name, arch): int(count) for name, arch, count in re.findall(pattern, log, re.DOTALL)}


def test_it_compiles_links_and_loads_with_no_spills_in_float32(source):
    done = build(source, CAMELS_BUILD_CUDA="1", TORCH_CUDA_ARCH_LIST="7.5;8.0;9.0;12.0")
    assert done.returncode == 0, done.stdout
    spilled = spills(done.stdout)
    kernels = {name for name, _ in spilled}
    assert set(spilled) == set(itertools.product(kernels, ARCHITECTURES))
    assert any("FusedProductsIf" in name for name in kernels)  # "If" is <float>, and "Id" <double>
    assert [
        key for key, count in spilled.items() if count and "FusedProductsId" not in key[0]
    ] == []
    state = probe(source)
    assert state["cuda"] is None
    assert all(state["bound"])
    assert sorted(state["info"]["cuda"]["targets"]) == sorted(ARCHITECTURES)


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    path = tmp_path_factory.mktemp("ptx") / "losses.ptx"
    flags = ["-std=c++17", "-arch=sm_80", "-ptx", "-o", path]
    subprocess.run(["nvcc", *flags, CHECKOUT / "csrc/cuda/losses.cu"], check=True)
    return path


def test_a_spill_would_be_seen(ptx):
    flags = "-arch=sm_80 -Xptxas=-v,--override-directive-values,--maxrregcount=24 -cubin"
    command = ["nvcc", *flags.split(), ptx]
    done = subprocess.run(command, cwd=ptx.parent, capture_output=True, text=True, check=True)
    assert any(spills(done.stderr).values())


def test_products_load_16_bytes_at_a_time_and_nothing_is_atomic(ptx):
    text = ptx.read_text()
    assert not re.search(r"\b(atom|red)\.", text)
    products = r"(FusedProducts|FormBands|ApplyBands|AccumulateMoments|ApplyMoments)If"
    kernels = [body for body in text.split(".entry ")[1:] if re.search(products, body.split()[0])]
    assert len(kernels) == 7
    for body in kernels:
        assert re.search(r"ld\.global\.v4\.[fb]32", body)
        assert re.search(r"ld\.shared\.v(4\.[fb]32|2\.[fb]64)", body)


@pytest.mark.parametrize(
    ("nvcc", "cause"),
    [
        (None, "no CUDA toolkit was found"),
        ("echo 'release 9.2, V9.2.88'", "is CUDA 9.2, but torch had"),
    ],
)
def test_a_missing_or_mismatched_toolkit_leaves_a_cpu_install(source, tmp_path, nvcc, cause):
    if nvcc:
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin" / "nvcc").write_text(f"#!/bin/sh\n{nvcc}\n")
        (tmp_path / "bin" / "nvcc").chmod(0o755)
    assert build(source, CUDA_HOME=str(tmp_path)).returncode == 0
    state = probe(source)
    assert state["cpu"] is None
    assert cause in state["cuda"]
    assert "--no-build-isolation" in state["cuda"]
    forced = build(source, CUDA_HOME=str(tmp_path), CAMELS_BUILD_CUDA="1")
    assert forced.returncode != 0
    assert cause in forced.stdout


def test_it_can_be_switched_off(source):
    assert build(source, CAMELS_BUILD_CUDA="0").returncode == 0
    state = probe(source)
    assert "CAMELS_BUILD_CUDA=0" in state["cuda"]
    assert not any(state["bound"])
