"""The CUDA library's build. These need nvcc and a CUDA build of torch, but no GPU."""

import itertools
import json
import re
import subprocess

import pytest

pytestmark = pytest.mark.install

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


def build(builder, source, **options):
    return builder.run("python", "setup.py", "build_ext", "--inplace", cwd=source, **options)


def probe(builder, source=None):
    """The state of the library in ``source``, or else of the installed one."""
    return json.loads(builder.run("python", "-c", PROBE, cwd=source).splitlines()[-1])


def spills(log):
    """(kernel, architecture) -> bytes spilled, from what ptxas printed."""
    pattern = r"entry function '(\w+)' for '(\w+)'.*?(\d+) bytes spill stores"
    return {(name, arch): int(count) for name, arch, count in re.findall(pattern, log, re.DOTALL)}


def test_it_compiles_links_and_loads_with_no_spills_in_float32(builder, built):
    spilled = spills(built.log)
    kernels = {name for name, _ in spilled}
    assert set(spilled) == set(itertools.product(kernels, ARCHITECTURES))
    assert any("FusedProductsIf" in name for name in kernels)  # "If" is <float>, and "Id" <double>
    assert [
        key for key, count in spilled.items() if count and "FusedProductsId" not in key[0]
    ] == []
    builder.install(built.wheel.as_uri())
    state = probe(builder)
    assert state["cuda"] is None
    assert all(state["bound"])
    assert sorted(state["info"]["cuda"]["targets"]) == sorted(ARCHITECTURES)


def test_a_spill_would_be_seen(built, tmp_path):
    kernel = next(name for name, _ in spills(built.log) if "FusedProductsIf" in name)
    limits = f"-Xptxas=-v,--entry={kernel},--override-directive-values,--maxrregcount=24"
    command = ["nvcc", "-arch=sm_80", limits, "-cubin", built.ptx]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert any(spills(done.stderr).values())


def test_products_load_16_bytes_at_a_time_and_nothing_is_atomic(built):
    text = built.ptx.read_text()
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
def test_a_missing_or_mismatched_toolkit_leaves_a_cpu_install(
    builder, source, tmp_path, nvcc, cause
):
    if nvcc:
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin" / "nvcc").write_text(f"#!/bin/sh\n{nvcc}\n")
        (tmp_path / "bin" / "nvcc").chmod(0o755)
    build(builder, source, CUDA_HOME=str(tmp_path))
    state = probe(builder, source)
    assert state["cpu"] is None
    assert cause in state["cuda"]
    assert "--no-build-isolation" in state["cuda"]
    forced = build(builder, source, succeeds=False, CUDA_HOME=str(tmp_path), CAMELS_BUILD_CUDA="1")
    assert cause in forced


def test_it_can_be_switched_off(builder, source):
    build(builder, source, CAMELS_BUILD_CUDA="0")
    state = probe(builder, source)
    assert "CAMELS_BUILD_CUDA=0" in state["cuda"]
    assert not any(state["bound"])
