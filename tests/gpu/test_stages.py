"""How `make test-gpu` keeps to its time, and what it reports. Small programs act as stages."""

import os
import sys
from pathlib import Path

import pytest

import gpu_stages
from gpu_stages import Stage


def python(name, code, seconds=60, **options):
    return Stage(name, seconds, [sys.executable, "-c", code], **options)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_stages, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(gpu_stages, "RESERVE_SECONDS", 0)

    def run(*plan, seconds=60):
        variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        passed = gpu_stages.run(plan, tmp_path, seconds, variables)
        lines = (tmp_path / "summary.txt").read_text().splitlines()
        return passed, [line.partition(" after ")[0].strip() for line in lines]

    return run


def test_only_an_essential_failure_stops_later_stages(run, tmp_path):
    plan = python("a", "1 / 0"), python("b", ""), python("c", "1 / 0", is_essential=True)
    assert run(*plan, python("d", "")) == (
        False,
        ["a: FAILED", "b: passed", "c: FAILED", "d: NOT RUN: c did not pass"],
    )
    assert "ZeroDivisionError" in (tmp_path / "a.log").read_text()


def test_a_stage_that_lacks_something_is_named_and_is_no_failure(run):
    assert run(python("a", "1 / 0", needs=["click"])) == (True, ["a: skipped: needs click"])


def test_a_stage_that_ignores_ctrl_c_is_killed_and_the_next_one_runs(run, tmp_path):
    stubborn = Stage("a", 1, ["sh", "-c", "trap '' INT; echo $$; exec sleep 600"])
    assert run(stubborn, python("b", "")) == (False, ["a: CUT by its own time limit", "b: passed"])
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "a.log").read_text()), 0)


def test_the_overall_limit_cuts_a_stage_and_names_those_left(run):
    assert run(Stage("a", 600, ["sleep", "600"]), python("b", ""), seconds=1) == (
        False,
        ["a: CUT by the overall time limit", "b: NOT RUN: no time was left"],
    )


def test_tests_that_need_a_missing_package_are_skipped_by_name(run, tmp_path):
    (tmp_path / "test_top.py").write_text("import absent_one")
    (tmp_path / "test_inside.py").write_text(
        "def test_fine(): pass\n"
        "def test_optional(): import absent_two\n"
        "def test_wrong(): import json.absent\n"
    )
    options = "-p", "missing_packages", f"--junitxml={tmp_path}/a.xml"
    command = sys.executable, "-m", "pytest", *options, f"--rootdir={tmp_path}", tmp_path
    assert run(Stage("a", 60, command))[1] == [
        "a: FAILED",
        "1 passed",
        "skipped: test_top: needs absent_one",
        "skipped: test_optional: needs absent_two",
        "failed: test_wrong",
    ]
