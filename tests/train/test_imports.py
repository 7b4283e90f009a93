"""A command imports the libraries that it uses, and no others."""

import subprocess
import sys

import numpy as np
import pytest

import camels_train
from support.changed_runs import EMBEDDINGS, LABELS
from support.fitted_runs import SMALL, digits

TABLES = {"pandas", "pyarrow", "bs4"}
LARGE = {"torch", "torch._dynamo", "torchvision", "timm", "transformers", "sklearn", "scipy", "PIL"}
LARGE |= {"matplotlib", "loky", "python_calamine", "fsspec", "fastapi", "onnx", *TABLES}
SCRIPT = """
import sys
from camels_train.cli import camels
camels(standalone_mode=False)
print(*sys.modules)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imports")
    np.savez(folder / "a.npz", x=EMBEDDINGS[100:200], y=LABELS[100:200])
    digits(range(3)).to_csv(folder / "a.csv", index=False)
    camels_train.fit(folder / "run", (EMBEDDINGS[:100], LABELS[:100]), **SMALL)
    return folder


@pytest.mark.parametrize(
    ("line", "used"),
    [
        ("fit --help", set()),
        ("history run", set()),
        ("undo run --drop", set()),
        ("learn run --data a.npz", {"torch"}),
        ("predict run a.npz", {"torch"}),
        ("evaluate run a.npz", {"torch"}),
        ("fit table --data a.csv --random-features 16", {"torch", *TABLES}),
    ],
)
def test_a_command(folder, line, used):
    command = sys.executable, "-c", SCRIPT, *line.split()
    said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    assert LARGE & set(said.splitlines()[-1].split()) == used
