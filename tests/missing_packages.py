"""A pytest plugin that skips, by name, whatever imports a package that is not installed.

Only `make test-gpu` loads it. Anywhere else, a missing package is a failure.
"""

import re

import pytest

_ESSENTIAL = {"torch", "camels_ext", "camels_train", "support"}


def _skipped_if_a_package_is_missing(report):
    found = report.failed and re.search(
        r"^E +ModuleNotFoundError: No module named '(\w+)'$", report.longreprtext, re.MULTILINE
    )
    if found and found[1] not in _ESSENTIAL:
        reason = f"Skipped: needs {found[1]}"
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, reason)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skipped_if_a_package_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skipped_if_a_package_is_missing((yield))
