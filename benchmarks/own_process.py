"""Runs one of this folder's scripts in a process of its own."""

import os
import subprocess
import sys


def run_script(
    script: str, *arguments: str, timeout: float | None = None, **variables: str
) -> subprocess.CompletedProcess[str]:
    environment = os.environ | variables
    environment.pop("PYTHONSAFEPATH", None)  # the script imports its neighbours
    command = [sys.executable, script, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
