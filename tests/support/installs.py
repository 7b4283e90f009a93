"""A user's new environment, which borrows nothing from the one that runs the tests."""

import os
import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


class Environment:
    def __init__(self, folder):
        venv.create(folder, with_pip=True)
        self.folder = folder

    def run(self, program, *arguments, cwd=None, succeeds=True, **variables):
        """Runs one of the environment's programs, and returns what it printed."""
        ours = Path(sys.executable).parent
        system = [entry for entry in os.get_exec_path() if Path(entry) != ours]
        path = os.pathsep.join([str(self.folder / "bin"), *system])
        done = subprocess.run(
            [self.folder / "bin" / program, *arguments],
            cwd=cwd or self.folder,
            env=os.environ | {"PATH": path, "PYTHONPATH": "", "CAMELS_BUILD_CUDA": ""} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (done.returncode == 0) == succeeds, done.stdout
        return done.stdout

    def install(self, url, **variables):
        self.run("pip", "uninstall", "--yes", "camels-ext")
        self.run("pip", "install", "--no-compile", f"camels-ext[train] @ {url}", **variables)
