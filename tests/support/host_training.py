"""Trains twice with the given flags of `camels train`: on the CPU kernels, and on the CUDA ones."""

import json
import sys
import tempfile
from pathlib import Path

from camels_train.cli import camels
from support.cuda_host import on_the_host

TERMS = "loss", "manifold", "orthogonality"


def train(flags, backend="native"):
    with tempfile.TemporaryDirectory() as folder:
        camels(["train", *flags, "--backend", backend, "--out", folder], standalone_mode=False)
        return json.loads(Path(folder, "results.json").read_text())


def train_on_both(flags):
    """Both results, and the names of the CUDA launches."""
    cpu = train(flags)
    with on_the_host("random") as stream:
        return cpu, train(flags), [launch.kernel for launch in stream.launches]


def largest_gap(cpu, other, term):
    """Relative, over the logged means."""
    logs = zip(cpu["losses"], other["losses"], strict=True)
    return max(abs(b[term] / a[term] - 1) for a, b in logs if term in a)


if __name__ == "__main__":
    cpu, cuda, launches = train_on_both(sys.argv[1:])
    # The reference shows how far rounding alone takes two runs apart.
    runs = {"CPU": cpu, "CUDA": cuda, "reference": train(sys.argv[1:], "reference")}
    print(f"{len(launches)} CUDA launches; {cuda['diagnostics'][-1]}")
    for name, results in runs.items():
        gaps = {term: f"{largest_gap(cpu, results, term):.2%}" for term in TERMS}
        print(f"{name}: accuracies {results['accuracy_matrix'][-1]}, largest gaps {gaps}")
