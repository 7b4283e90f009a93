"""Runs what is not yet in --out, and prints the tables.

A method with several candidates is tuned on the validation part, with the first seed.
"""

import argparse
import itertools
import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from camels_train.report.cells import mean_and_any_deviation
from real_work import by_class, by_time, data, shortcuts
from real_work.by_class import Figures
from real_work.tables import file_of, print_table

SEEDS = (0, 1, 2)
TEXT, IMAGES, STREAMS = (
    ("Banking77", "CLINC150"),
    ("CIFAR-100", "EuroSAT"),
    ("taxi fares", "electricity"),
)
_HALF_LIVES = (1000, 2000, 4000, 8000)  # in rows
# The learning rate, the logits' weight, the old-class margin, and the share of rows that it stores.
_DERPP_ON_A_RESNET = [
    (3e-3, 0.2, 0.55, 1),
    (3e-3, 0.2, 2.5, 0.5),
    (3e-3, 0.2, 1.5, 0.25),
    (3e-3, 0.05, 1.5, 0.25),
    (1e-3, 0.05, 1.5, 0.25),
    (3e-3, 0.05, 2.5, 0.5),
    (3e-3, 0.01, 1.5, 0.5),
    (3e-3, 0.05, 2.5, 1),
    (3e-3, 0.05, 4, 0.5),
]
_DERPP_ON_AN_MLP = [
    (1e-3, 0.2, 0.55, 1),
    (1e-3, 0.2, 2.5, 0.5),
    (1e-3, 0.2, 1.5, 0.25),
    (3e-3, 0.2, 0.55, 1),
    (3e-3, 0.2, 1.5, 0.25),
    (3e-3, 0.05, 0.55, 1),
    (1e-2, 0.2, 0.55, 1),
    (1e-2, 0.05, 0.55, 1),
    (3e-3, 0.01, 0.55, 1),
]


class Method(NamedTuple):
    run: Callable[..., Figures]
    candidates: Sequence[dict[str, Any]] = ({},)
    seeds: Sequence[int] = SEEDS


def grid(**values: Sequence[Any]) -> list[dict[str, Any]]:
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def methods_of(work: str) -> dict[str, Method]:
    if work in STREAMS:
        losses = {"loss": ["squared_error", "absolute_error"]} if work == "taxi fares" else {}
        trees = {"max_leaf_nodes": [4, 31], "max_iter": [100, 300]}
        on_streams = {
            "fit": Method(by_time.frozen),
            "boosting": Method(by_time.boosting, grid(**trees, **losses)),
            "DER++": Method(by_time.derpp, grid(lr=[3e-4, 1e-3, 3e-3])),
        }
        if work == "electricity":
            on_streams["fading fit"] = Method(by_time.frozen, grid(half_life=_HALF_LIVES))
            on_streams["fading boosting"] = Method(
                by_time.boosting, grid(half_life=_HALF_LIVES, **trees)
            )
        return on_streams
    tried = _DERPP_ON_A_RESNET if work in IMAGES else _DERPP_ON_AN_MLP
    derpp = [dict(zip(("lr", "alpha", "margin", "share"), each, strict=True)) for each in tried]
    methods = {
        "fit": Method(by_class.frozen),
        "DER++": Method(by_class.derpp, derpp),
        "LDA": Method(by_class.lda, grid(shrinkage=[0.001, 0.03, 0.3])),
    }
    if work == "letter":
        boosting = Method(by_class.boosting, grid(max_iter=[100, 300], early_stopping=[False]))
        return methods | {"at once": Method(by_class.frozen_at_once), "boosting": boosting}
    if work in TEXT:
        return methods
    methods |= {
        "--adapt": Method(by_class.adapted, seeds=SEEDS[:1]),
        "first stage": Method(by_class.first_stage_only, seeds=SEEDS[:1]),
        "at once": Method(by_class.adapted_at_once, grid(lambda_anchor=[0, 2]), SEEDS[:1]),
    }
    if work == "CIFAR-100":
        methods["no anchor"] = Method(by_class.adapted, [{"lambda_anchor": 0}], seeds=SEEDS[:1])
    return methods


WORKS = (*TEXT, "letter", *STREAMS, *IMAGES)


def measure(work: str, name: str, root: Path, out: Path) -> None:
    method = methods_of(work)[name]

    def figures(settings: dict[str, Any], seed: int, validating: bool) -> Figures:
        path = file_of(out, work, name, *(("validation", settings) if validating else (seed,)))
        if not path.exists() or json.loads(path.read_text())["settings"] != settings:
            load = by_time.load if work in STREAMS else data.load
            found = method.run(load(work, root, validating), seed, **settings)
            path.write_text(json.dumps(found | {"settings": settings}))
            print(path.stem, found, flush=True)
        stored: Figures = json.loads(path.read_text())
        return stored

    best, sign = method.candidates[0], -1 if work == "taxi fares" else 1
    if len(method.candidates) > 1:
        best = max(method.candidates, key=lambda each: sign * figures(each, 0, True)["score"])
    for seed in method.seeds:
        figures(best, seed, False)


def cell(out: Path, work: str, name: str, key: str = "score") -> str:
    method = methods_of(work).get(name)
    paths = [file_of(out, work, name, seed) for seed in method.seeds] if method else []
    if method is None or not all(path.exists() for path in paths):
        return ""
    values = [json.loads(path.read_text())[key] for path in paths]
    digits = 2 if work == "taxi fares" else 1
    return " ± ".join(f"{value:.{digits}f}" for value in mean_and_any_deviation(values))


def print_tables(out: Path) -> None:
    names = "fit", "--adapt", "first stage", "DER++", "LDA", "boosting", "at once"
    rows = [[work, *(cell(out, work, name) for name in names)] for work in WORKS]
    rows += [
        [f"{w}, every block", *(cell(out, w, name, "every block") for name in names)]
        for w in STREAMS
    ]
    print_table(["work", *names], rows)
    print_table(
        ["electricity, with a half-life", "the last two blocks", "every block"],
        [
            [
                name,
                *(cell(out, "electricity", f"fading {name}", k) for k in ("score", "every block")),
            ]
            for name in ("fit", "boosting")
        ],
    )
    keys = "score", "adapted alone", "not carried"
    ablations = ("CIFAR-100", "--adapt"), ("CIFAR-100", "no anchor"), ("EuroSAT", "--adapt")
    print_table(
        ["run", "mixed with the frozen head", "adapted head alone", "that head, not carried"],
        [[", ".join(run), *(cell(out, *run, key) for key in keys)] for run in ablations],
    )
    by_classes = [work for work in WORKS if work not in STREAMS]
    print_table(
        ["calibration error", *by_classes],
        [
            [name, *(cell(out, work, name, "calibration") for work in by_classes)]
            for name in names[:2]
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path, default=Path("build/real-work"))
    parser.add_argument("--only", nargs="*", default=WORKS, metavar="WORK[:METHOD]")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_flush_denormal(True)
    with shortcuts.taken(), warnings.catch_warnings(action="ignore"):
        for work, _, name in (each.partition(":") for each in arguments.only):
            for method in [name] if name else methods_of(work):
                measure(work, method, arguments.data_dir, arguments.out)
    print_tables(arguments.out)


if __name__ == "__main__":
    main()
