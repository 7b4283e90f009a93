"""Each way of installing gives a native `camels train` outside the checkout.

These install the last commit, into a new environment.
"""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

CHECKOUT = Path(__file__).parents[2]


def run(*command, cwd, build_cuda=False):
    # Only the system's tools, so that nothing is borrowed from the development environment.
    path = [
        p for p in os.environ["PATH"].split(os.pathsep) if Path(p) != Path(sys.executable).parent
    ]
    environment = os.environ | {
        "PATH": os.pathsep.join(path),
        "PYTHONPATH": "",
        "CAMELS_BUILD_CUDA": str(int(build_cuda)),
        "TORCH_CUDA_ARCH_LIST": "8.0",
    }
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True)
    run(
        folder / "bin" / "pip", "install", "pip>=24.1", cwd=folder
    )  # older ones refuse git+file:///
    yield folder / "bin"
    venv.create(folder, clear=True)  # it holds gigabytes


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributions")
    run("git", "clone", CHECKOUT, "source", cwd=folder)
    run(
        sys.executable, "-m", "build", "--no-isolation", "-x", "--outdir", ".", "source", cwd=folder
    )
    return folder


@pytest.mark.parametrize("source", ["git", "*.whl", "*.tar.gz"])
def test_install(source, programs, distributions, tmp_path):
    url = (
        f"git+{CHECKOUT.as_uri()}" if source == "git" else next(distributions.glob(source)).as_uri()
    )
    run(programs / "pip", "uninstall", "--yes", "camels-ext", cwd=tmp_path)
    install = programs / "pip", "install", "--no-compile", f"camels-ext[train] @ {url}"
    if source == "*.tar.gz":
        # nvcc is slow, so only the sdist, which could lack a file, follows the steps for CUDA.
        run(programs / "pip", "install", "torch", "setuptools>=77", "ninja", cwd=tmp_path)
        run(*install, "--no-build-isolation", cwd=tmp_path, build_cuda=True)
    else:
        run(*install, cwd=tmp_path)
    run(programs / "camels", "train", "--tasks", "2", "--out", "run", cwd=tmp_path)
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    assert results["backend"] == "native"
    assert results["average_accuracy"] > 0.5
