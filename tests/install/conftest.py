"""The last commit, built once as an sdist and from that as a wheel with the CUDA kernels."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support.installs import CHECKOUT, Environment


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("environment"))
    environment.run("pip", "install", "pip>=24.1")  # older ones refuse git+file:///
    yield environment
    shutil.rmtree(environment.folder)  # it holds gigabytes


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The unpacked sdist. Each build in it reuses the objects of those before."""
    folder = tmp_path_factory.mktemp("sdist")
    subprocess.run(["git", "clone", CHECKOUT, "clone"], cwd=folder, check=True)
    build = "-m build --sdist --no-isolation --outdir . clone"
    subprocess.run([sys.executable, *build.split()], cwd=folder, check=True)
    (sdist,) = folder.glob("*.tar.gz")
    shutil.unpack_archive(sdist, folder, filter="data")
    return folder / sdist.name.removesuffix(".tar.gz")


@pytest.fixture(scope="session")
def builder(environment):
    """The environment, with what docs/install.md asks for before a build without isolation."""
    environment.run("pip", "install", "--no-compile", "torch", "setuptools>=77", "ninja")
    return environment


@pytest.fixture(scope="session")
def built(builder, source, tmp_path_factory):
    """The wheel, the log of its build, and the PTX of the kernels on rows."""
    folder = tmp_path_factory.mktemp("built")
    log = builder.run(
        *("pip", "wheel", "--verbose", "--no-build-isolation", "--no-deps", source),
        cwd=folder,
        CAMELS_BUILD_CUDA="1",
        TORCH_CUDA_ARCH_LIST="7.5;8.0;9.0;12.0",
        NVCC_APPEND_FLAGS=f"--keep --keep-dir {folder}",
    )
    (wheel,) = folder.glob("*.whl")
    return SimpleNamespace(wheel=wheel, log=log, ptx=folder / "losses.compute_80.ptx")
