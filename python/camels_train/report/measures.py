"""A finished run, and the quantities of the paper's theorem as measured on it.

They use a fixed probe of each task's test samples, embedded twice: by the expert, which is the
model as that task ended, and by the final model.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from camels_ext.losses import subspace_basis
from camels_train.errors import UserError
from camels_train.experiments.engine.evaluation import class_prototypes
from camels_train.experiments.runs.folder import RunFolder
from camels_train.experiments.runs.stages import warn_if_stray
from camels_train.metrics import ACCURACY, Measure, measure_of

SUBSPACE_ENERGY = 0.9


@dataclass(frozen=True)
class Run:
    name: str
    results: dict[str, Any]
    expert: list[Tensor]
    final: list[Tensor]
    labels: list[Tensor]

    @property
    def tasks(self) -> int:
        return len(self.final)

    @property
    def measure(self) -> Measure:
        return measure_of(self.results)

    @property
    def scores(self) -> Tensor:
        matrix = torch.tensor(self.results[self.measure.matrix], dtype=torch.float64)
        return self.measure.scale * matrix


def load_run(path: Path, name: str) -> Run:
    folder = RunFolder(path).current()
    if not folder.is_finished():
        unfinished = folder.checkpoint_file.exists()
        advice = "Finish it with --resume." if unfinished else "Give a folder from `camels train`."
        raise UserError(f"{path} holds no finished run. {advice}")
    warn_if_stray(RunFolder(path))
    embeddings = folder.read_embeddings()
    return Run(
        name, folder.read_results(), *(embeddings[key] for key in ("expert", "final", "labels"))
    )


def cosine_distances(unit: Tensor) -> Tensor:
    return 1 - unit @ unit.T


def distortion(expert: Tensor, final: Tensor) -> float:
    """The mean absolute change of the cosine between two samples."""
    change = (cosine_distances(final) - cosine_distances(expert)).abs().fill_diagonal_(0)
    return change.sum().item() / max(len(final) * (len(final) - 1), 1)


def prototype_drift(expert: Tensor, final: Tensor, labels: Tensor) -> float:
    """The mean cosine distance from a class's prototype under the expert to its final one."""
    distinct, classes = labels.unique(return_inverse=True)
    before, after = (class_prototypes(z, classes, len(distinct)) for z in (expert, final))
    return max(1 - torch.linalg.vecdot(before, after).mean().item(), 0)


def subspace_overlaps(embeddings: list[Tensor]) -> Tensor:
    """The mean squared cosine of the principal angles between each two tasks' main subspaces."""
    bases = [subspace_basis(z, energy=SUBSPACE_ENERGY, backend="reference") for z in embeddings]
    return torch.tensor(
        [
            [(a.T @ b).square().sum() / max(min(a.shape[1], b.shape[1]), 1) for b in bases]
            for a in bases
        ]
    )


def theorem_quantities(run: Run) -> dict[str, list[float]]:
    """One value for each task."""
    others = subspace_overlaps(run.final).fill_diagonal_(0).sum(dim=1) / max(run.tasks - 1, 1)
    change = "change in error, points" if run.measure is ACCURACY else "change in error"
    return {
        "distortion": list(map(distortion, run.expert, run.final)),
        "overlap with other tasks": others.tolist(),
        "prototype drift": list(map(prototype_drift, run.expert, run.final, run.labels)),
        change: (run.measure.sign * (run.scores.diagonal() - run.scores[-1])).tolist(),
    }
