"""Our head beside those that a user could refit, from five rows a class to all of CIFAR-100.

It runs what is not yet in --out, and prints the tables. Each rival is tuned on validation rows.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camels_train.report.cells import mean_and_deviation
from real_work import embedded, head_rivals
from real_work.by_class import Figures, calibration_error
from real_work.embedded import Rows
from real_work.head_rivals import Model
from real_work.tables import file_of, print_table

SEEDS = (0, 1, 2)
_SMALL_CLASSES = 10


class Work(NamedTuple):
    data: str
    rows_per_class: int = 0  # 0 takes all
    stages: int = 1
    has_small_classes: bool = False  # whether only ten classes are cut to that many rows


SMALL = "Banking77, ten intents of 5 rows"
WORKS = {
    "Banking77": Work("Banking77", stages=7),
    "CLINC150": Work("CLINC150", stages=10),
    **{f"{s}, {n} rows a class": Work(s, n) for s in ("Banking77", "CLINC150") for n in (5, 10)},
    **{name: Work(name, stages=10 if "CIFAR" in name else 1) for name in embedded.IMAGES},
    SMALL: Work("Banking77", 5, has_small_classes=True),
}


class Rival(NamedTuple):
    fit: Callable[[Rows, int, Any], list[Model]]
    candidates: Sequence[float]
    is_random: bool = False
    gets_layers: bool = False


RIVALS = {
    "logistic": Rival(head_rivals.logistic, (1, 10, 100, 1000)),
    "logistic, our layers": Rival(head_rivals.logistic, (10, 100, 1000), gets_layers=True),
    "neighbours": Rival(head_rivals.neighbours, (1, 3, 5, 10, 20, 40)),
    "RanPAC": Rival(head_rivals.ranpac, (10, 100, 1000, 10_000), is_random=True),
    "balanced logistic": Rival(
        partial(head_rivals.logistic, class_weight="balanced"), (1, 10, 100, 1000)
    ),
}
METHODS = (
    "fit",
    "last layer",
    "no cosines",
    *(name for name in RIVALS if "balanced" not in name),
    "SetFit",
)
_FOR_SMALL = "fit", "no cosines", "balanced logistic"


class Split(NamedTuple):
    train: Rows
    tuning: Rows  # the training rows that are not among those for validation
    validation: Rows
    test: Rows
    small: Tensor  # classes


def split(work: Work, parts: dict[str, Rows], seed: int) -> Split:
    """A set without a validation part gives every fifth training row for that."""
    train = tuning = parts["train"]
    if (validation := parts.get("val")) is None:
        is_held_out = train.places % 5 == 0
        tuning, validation = train.at(~is_held_out), train.at(is_held_out)
    generator = torch.Generator().manual_seed(seed)
    classes = torch.randperm(int(train.y.max()) + 1, generator=generator)
    small = classes[:_SMALL_CLASSES] if work.has_small_classes else classes
    if work.rows_per_class:
        order = torch.randperm(len(tuning.y), generator=generator)
        few = [order[tuning.y[order] == each][: work.rows_per_class] for each in small]
        train = tuning = tuning.at(torch.cat([*few, order[~torch.isin(tuning.y[order], small)]]))
    return Split(train, tuning, validation, parts["test"], small)


def _accuracy(logits: Tensor, y: Tensor) -> float:
    return float((logits.argmax(dim=1) == y).double().mean())


def measure(work: Work, method: str, own: Split, seed: int, root: Path) -> Figures:
    """The time is that of fitting and of answering the test rows, without tuning or embedding."""
    rival = RIVALS.get(method)
    if method != "fit" and not (rival and rival.gets_layers):
        own = own._replace(**{n: getattr(own, n).last_layer() for n in Split._fields[:4]})
    if rival:
        models = rival.fit(own.tuning, seed, rival.candidates)
        scores = [_accuracy(model(own.validation), own.validation.y) for model in models]
        best = rival.candidates[scores.index(max(scores))]
    started = time.process_time()
    if rival:
        logits = rival.fit(own.train, seed, [best])[0](own.test)
    elif method == "SetFit":
        pairs = embedded.samples(work.data, root)
        texts = [pairs["train"][place][0] for place in own.train.places]
        logits = head_rivals.setfit(texts, own.train.y, seed)([x for x, _ in pairs["test"]])
    else:
        logits = head_rivals.ours(own.train, seed, work.stages, method != "no cosines")(own.test)
    seconds = (time.process_time() - started) / (1 if rival else work.stages)
    confidence, answers = logits.softmax(dim=1).max(dim=1)
    is_small = torch.isin(own.test.y, own.small)
    return {
        "score": _accuracy(logits, own.test.y),
        "recall": _accuracy(logits[is_small], own.test.y[is_small]),
        "calibration": calibration_error(confidence, answers == own.test.y) / 100,
        "seconds": seconds,
        "setting": best if rival else 0,
    }


def seeds_of(work: Work, method: str) -> Sequence[int]:
    if method not in (_FOR_SMALL if work.has_small_classes else METHODS):
        return ()
    if method == "SetFit":
        return SEEDS[:1] if work == Work("Banking77", 5) else ()  # which alone takes 11 minutes
    if method == "logistic, our layers" and work.data.startswith("CIFAR"):  # too slow to tune
        return ()
    is_random = method not in RIVALS or RIVALS[method].is_random or work.rows_per_class
    return SEEDS if is_random else SEEDS[:1]


def print_tables(out: Path) -> None:
    def cell(work: str, method: str, key: str) -> str:
        paths = [file_of(out, work, method, seed) for seed in seeds_of(WORKS[work], method)]
        if not paths or not all(path.exists() for path in paths):
            return ""
        values = [json.loads(path.read_text())[key] for path in paths]
        return f"{fmean(values):.1f}" if key == "seconds" else mean_and_deviation(values, 1)

    works = [name for name in WORKS if name != SMALL]
    for key, methods in [("score", METHODS), ("seconds", METHODS), ("calibration", METHODS[:4])]:
        print_table([key, *methods], [[w, *(cell(w, m, key) for m in methods)] for w in works])
    keys, methods = ("recall", "score"), _FOR_SMALL
    print_table([SMALL, *keys], [[m, *(cell(SMALL, m, key) for key in keys)] for m in methods])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path, default=Path("build/heads"))
    parser.add_argument("--works", nargs="*", default=WORKS, choices=WORKS)
    parser.add_argument("--methods", nargs="*", default=[*METHODS, "balanced logistic"])
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    load = cache(partial(embedded.load, root=given.data_dir, out=given.out))
    warnings.simplefilter("ignore")
    for name in given.works:
        for method in given.methods:
            for seed in seeds_of(work := WORKS[name], method):
                if not (path := file_of(given.out, name, method, seed)).exists():
                    own = split(work, load(work.data), seed)
                    path.write_text(json.dumps(measure(work, method, own, seed, given.data_dir)))
                    print(path.stem, path.read_text(), flush=True)
    print_tables(given.out)


if __name__ == "__main__":
    main()
