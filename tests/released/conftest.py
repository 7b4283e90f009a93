import json
import shutil
import tarfile
from pathlib import Path

import pytest

from camels_ext._objective import Objective
from camels_ext.margin import OldClassMargin


@pytest.fixture(scope="session")
def _archives(tmp_path_factory):
    return tmp_path_factory.mktemp("released")


@pytest.fixture
def unpack(_archives, tmp_path, monkeypatch):
    """Puts an archive's files in the working folder, and gives the folder of the release."""

    def unpack(commit, name):
        records, unpacked = Path(__file__).with_name(commit), _archives / commit / name
        if not unpacked.exists():
            with tarfile.open(records / f"{name}.tar.xz") as archive:
                archive.extractall(unpacked, filter="data")
        shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        return records

    return unpack


@pytest.fixture
def expected(release):
    """What the release's own code made of what it had stored."""
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def released_camels_plus(monkeypatch):
    """The releases trained against unseen classes, and held logits by a share of the loss."""

    def lower(margin, logits, y, strength):
        return margin.lower(logits, strength)

    monkeypatch.setattr(OldClassMargin, "lower_and_skip_unseen", lower)
    monkeypatch.setattr(Objective, "_unit_of_loss", lambda *_: None)
