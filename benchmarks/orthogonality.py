"""Where does the orthogonality term help? A search over its basis and its weight, on MNIST.

In each setting, every basis and weight is scored on validation data. The best then runs on the test
data with other seeds, beside the same seeds without the term. The gain is given with its standard
error.
"""

import argparse
import functools
import itertools
import multiprocessing
import statistics
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.losses import projection_loss, subspace_basis
from camels_train import Batch, train
from camels_train.config.options import changed
from camels_train.config.settings import FLAGS, DataSettings
from camels_train.data import Samples, load_dataset
from camels_train.experiments.engine.evaluation import class_prototypes
from camels_train.experiments.methods.camels import Camels
from camels_train.experiments.methods.camels_plus import CamelsPlus

TUNING_SEEDS, SEEDS = (100, 101), range(5)
BASES, WEIGHTS = ("batch", "truncated", "class-aware"), (0.03, 0.3, 3.0)
SCENARIOS: dict[str, dict[str, Any]] = {
    "split": {"logit_scale": 5.0, "lambda_man": 2.0},
    "permuted": {"lambda_man": 100.0},
}


class WithBasis(Camels):
    """Projects on a basis of the whole memory, which is made at each task's end."""

    class Options(Camels.Options):
        basis: Literal["truncated", "class-aware"] = "truncated"
        weight: float = 0.0

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        self._labels = batch.y
        return super().losses(batch)

    def with_terms(self, loss: Tensor, z: Tensor, *replayed: Any) -> dict[str, Tensor]:
        losses = super().with_terms(loss, z, *replayed)
        if self.options.basis == "truncated":
            term = projection_loss(z, self._basis)
        else:
            term = (F.normalize(z)[:, None] @ self._basis[self._labels]).square().sum() / len(z)
        return losses | {"loss": losses["loss"] + self.options.weight * term}

    def end_task(self, samples: Samples, task: int) -> None:
        super().end_task(samples, task)
        _, y, z_ref, _ = self.memory.contents()
        if self.options.basis == "truncated":
            self._basis = subspace_basis(z_ref, energy=0.9)
            return
        # For each class, the span of the other classes' means.
        classes = self.model.head.out_features
        means = class_prototypes(z_ref, y, classes)
        spans = (subspace_basis(means[torch.arange(classes) != own]) for own in range(classes))
        self._basis = torch.stack([F.pad(span, (0, classes - span.shape[1])) for span in spans])


class PlusWithBasis(WithBasis, CamelsPlus):
    class Options(WithBasis.Options, CamelsPlus.Options):
        pass


def accuracy(settings: dict[str, Any], basis: str, weight: float, seed: int) -> float:
    term: dict[str, Any] = {"lambda_orth": weight}
    if basis != "batch":
        method = WithBasis if settings["method"] == "camels" else PlusWithBasis
        term = {"method": method, "lambda_orth": 0.0, "basis": basis, "weight": weight}
    validation = 1 / 6 if seed in TUNING_SEEDS else 0.0
    results = train(**settings | term, seed=seed, validation=validation)
    return float(100 * results["average_accuracy"])


def line(data_dir: str, cell: tuple[str, str, int, int]) -> str:
    torch.set_num_threads(1)
    method, scenario, latent_dim, buffer = cell
    settings = {
        **{"data": "mnist", "data_dir": data_dir, "scenario": scenario, "epochs": 1},
        **{"method": method, "latent_dim": latent_dim, "buffer": buffer},
        **{"task_shares": "0.2" if scenario == "permuted" else "1"},
        **{"lr": 1e-3, "lr_schedule": "cosine"},
        **(SCENARIOS[scenario] if method == "camels" else {}),
    }
    _, basis, weight = max(
        (sum(accuracy(settings, basis, weight, seed) for seed in TUNING_SEEDS), basis, weight)
        for basis, weight in itertools.product(BASES, WEIGHTS)
    )
    without = [accuracy(settings, "batch", 0.0, seed) for seed in SEEDS]
    gains = [accuracy(settings, basis, weight, seed) - without[seed] for seed in SEEDS]
    gain = f"{statistics.fmean(gains):+.2f} ± {statistics.stdev(gains) / len(gains) ** 0.5:.2f}"
    cells = [*cell, f"{statistics.fmean(without):.2f}", f"{basis}, {weight:g}", gain]
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--jobs", type=int, default=2)
    given = parser.parse_args()
    named = DataSettings.pick({name: each.default for name, each in FLAGS.items()})
    load_dataset(changed(named, data="mnist", data_dir=given.data_dir))  # downloads it, just once
    print("| method | scenario | latent | buffer | without the term | best basis, weight | gain |")
    print("| --- " * 7 + "|")
    grid = itertools.product(["camels", "camels-plus"], SCENARIOS, [64, 256], [50, 500])
    with multiprocessing.get_context("spawn").Pool(given.jobs) as pool:
        for each in pool.imap(functools.partial(line, given.data_dir), grid):
            print(each, flush=True)
