"""Each way of installing gives a native `camels train` outside the checkout."""

import json

import pytest

from support.installs import CHECKOUT

pytestmark = pytest.mark.install


def assert_trains_natively(environment, out):
    environment.run("camels", "train", "--tasks", "2", "--out", out)
    results = json.loads((out / "results.json").read_text())
    assert results["backend"] == "native"
    assert results["average_accuracy"] > 0.5


def test_from_git_with_build_isolation(environment, tmp_path):
    """This comes first, so that the install must bring along all that it needs."""
    assert "torch" not in environment.run("pip", "list")
    environment.install(f"git+{CHECKOUT.as_uri()}", CAMELS_BUILD_CUDA="0")
    assert_trains_natively(environment, tmp_path / "run")


def test_from_the_wheel_of_the_sdist(environment, built, tmp_path):
    environment.install(built.wheel.as_uri())
    assert_trains_natively(environment, tmp_path / "run")
    assert "not built" not in environment.run("camels", "doctor")
