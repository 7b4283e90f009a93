import re
from pathlib import Path

import pytest

from support import processes


@pytest.mark.native
def test_everything_that_runs_on_the_pretend_device(tmp_path):
    """In a process of its own, since torch cannot forget a device once it has been registered."""
    paths = "tests/pretend", "tests/gpu/test_rehearsal.py", "tests/gpu/test_training.py"
    options = "-q", "--device=pretend", f"--basetemp={tmp_path}", "-p", "no:cacheprovider"
    root = Path(__file__).parents[1]
    output = processes.finish(processes.start("-m", "pytest", *paths, *options, cwd=root))
    assert not re.search(r"\d+ (skipped|deselected)", output), output
