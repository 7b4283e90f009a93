"""`--adapt` against the frozen head on the default image encoder, for new classes and domains."""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import camels_train
from camels_train.report.cells import mean_and_deviation
from real_work import data, shortcuts
from real_work.data import Rows

SIDE = 112
_STAGES, _DOMAIN_CLASSES = 4, 20
_DOMAINS: list[Callable[[np.ndarray], np.ndarray]] = [
    lambda x: x,
    lambda x: 255 - x,  # a negative
    lambda x: x[:, :, ::-1],  # upside down
    lambda x: x.mean(axis=1, keepdims=True).repeat(3, axis=1).astype(np.uint8) // 64 * 64,
]


def _images(root: Path, start: int, count: int, classes: int, part: str = "train") -> Rows:
    return data.images(root / "cifar100" / part, start, start + count, True, SIDE, classes)


def _scored(root: Path, count: int, classes: int, validating: bool) -> Rows:
    if validating:
        return _images(root, 400, count, classes)
    return _images(root, 0, count, classes, "test")


def new_classes(root: Path, seed: int, validating: bool) -> tuple[list[Rows], Rows]:
    work = data.Work(_images(root, 0, 50, 40), _scored(root, 50, 40, validating), _STAGES, {})
    return list(map(work.train.where, work.in_stages(seed))), work.test


def new_domains(root: Path, seed: int, validating: bool) -> tuple[list[Rows], Rows]:
    """Each image is in one domain. The seed orders the domains."""

    def in_domains(rows: Rows) -> list[Rows]:
        parts = (rows.where(torch.arange(len(rows.y)) % _STAGES == n) for n in range(_STAGES))
        return [Rows(change(x).copy(), y) for change, (x, y) in zip(_DOMAINS, parts, strict=True)]

    stages = in_domains(_images(root, 0, 100, _DOMAIN_CLASSES))
    x, y = zip(*in_domains(_scored(root, 100, _DOMAIN_CLASSES, validating)), strict=True)
    order = np.random.default_rng(seed).permutation(_STAGES)
    return [stages[n] for n in order], Rows(np.concatenate(x), torch.cat(y))


def accuracy(stages: list[Rows], test: Rows, **settings: Any) -> float:
    with tempfile.TemporaryDirectory() as run:
        results = camels_train.fit(run, tuple(stages[0]), image_size=SIDE, **settings)
        for stage in stages[1:]:
            results = camels_train.learn(run, tuple(stage))
    found: Any = results.model.predict(test.x)
    return float((torch.tensor(list(map(int, found.labels))) == test.y).double().mean())


def main() -> None:
    works = {"new classes": new_classes, "new domains": new_domains}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--only", nargs="*", default=works, choices=works)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validating", action="store_true")
    given = parser.parse_args()
    torch.set_flush_denormal(True)
    with shortcuts.taken(), warnings.catch_warnings(action="ignore"):
        for name in given.only:
            for adapt in (False, True):
                started, scores = time.process_time(), []
                for seed in range(given.seeds):
                    stages, test = works[name](given.data_dir, seed, given.validating)
                    scores.append(accuracy(stages, test, seed=seed, adapt=adapt))
                seconds = (time.process_time() - started) / given.seeds
                print(
                    f"{name}, {adapt=}: {mean_and_deviation(scores, 1)}, {seconds:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
