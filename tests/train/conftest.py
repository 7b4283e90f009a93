import json
import struct

import pytest
import torch
from click.testing import CliRunner

from camels_train.cli import camels
from support.reading import load


class Command:
    """Runs `camels` in this process, in an empty folder."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, line):
        return CliRunner().invoke(camels, line.split(), catch_exceptions=False)

    def train(self, flags="", out="run"):
        result = self(f"train --out {out} {flags}")
        assert result.exit_code == 0, result.output
        return json.loads((self.folder / out / "results.json").read_text())

    def error(self, line):
        result = self(line)
        assert result.exit_code != 0
        assert "Traceback" not in result.output
        return " ".join(result.stderr.split())


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(tmp_path)


@pytest.fixture
def csv(tmp_path):
    def write(content, **settings):
        path = tmp_path / "data.CSV"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, **settings)

    return write


@pytest.fixture
def mnist_folder(tmp_path):
    """Noise in MNIST's file format."""
    raw = tmp_path / "sets" / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part, count in [("train", 100), ("t10k", 20)]:
        images = torch.randint(256, (count, 28, 28), dtype=torch.uint8).numpy().tobytes()
        labels = bytes(index % 10 for index in range(count))
        header = struct.pack(">4i", 2051, count, 28, 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + images)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels)
    return tmp_path / "sets"
