import tarfile
from pathlib import Path

import pytest

RELEASES = [Path(__file__).with_name(commit) for commit in ["16cd2cc"]]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    """The folder of a release's records. What it stored is unpacked in the working folder."""
    with tarfile.open(request.param / "stored.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return request.param
