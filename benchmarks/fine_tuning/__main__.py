"""Fine-tunes pretrained models with the anchor at its defaults, and with tuned rivals.

Each rival chooses its weight on validation data, with one seed. Three other seeds are then
scored on test data. Finished runs are kept in --out, so it can be started again.

Needs DATA/banking77/{train,test}.csv, DATA/clinc150/data_full.json, DATA/cranfield/cran*,
DATA/eurosat/<class>/*, and DATA/cifar10/{train,test}/<class>/* and likewise cifar100.
"""

import argparse
import functools
import json
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from fine_tuning import cost
from fine_tuning.images import Satellite
from fine_tuning.language import Language
from fine_tuning.methods import AVERAGED, GRAM, OURS, PLAIN, Method, averaged, fine_tuned
from fine_tuning.sentences import Sentences
from fine_tuning.work import Part, Work

TUNING_SEED, SEEDS = 100, (0, 1, 2)
WEIGHTS = 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0
WORK: dict[str, Callable[[Path], Work]] = {
    "distilgpt2": lambda root: Language(root, "distilbert/distilgpt2", steps=40, rate=3e-3),
    "smollm2": lambda root: Language(root, "HuggingFaceTB/SmolLM2-135M", steps=24, rate=3e-3),
    "sentences": Sentences,
    "images": Satellite,
}
NOT_TUNED = Method("not fine-tuned")


class Runs:
    """The scores of one piece of work, each computed once."""

    def __init__(self, work: Work, folder: Path) -> None:
        self.work, self.folder = work, folder
        self._plain = functools.cache(lambda seed: fine_tuned(work, Method(PLAIN), seed))
        folder.mkdir(parents=True, exist_ok=True)

    def _model(self, method: Method, seed: int) -> Any:
        if method == NOT_TUNED:
            return self.work.model()
        if method.name == AVERAGED:
            return averaged(self.work, self._plain(seed), method.weight or 0)
        return self._plain(seed) if method.name == PLAIN else fine_tuned(self.work, method, seed)

    def scores(self, method: Method, seed: int) -> list[float]:
        part: Part = "validation" if seed == TUNING_SEED else "test"
        file = self.folder / f"{method.name}-{method.weight}-{seed}.json"
        if not file.exists():
            file.write_text(json.dumps(self.work.scores(self._model(method, seed), part)))
        return list(json.loads(file.read_text()))

    def _best(self, name: str, weights: Iterable[float]) -> float:
        return max(
            weights, key=lambda each: self.work.merit(self.scores(Method(name, each), TUNING_SEED))
        )

    def tuned(self, name: str) -> Method:
        if name == AVERAGED:
            return Method(name, self._best(name, (0.25, 0.5, 0.75)))
        if name not in self.work.rivals:
            return Method(name, self.work.gram_weight if name == GRAM else None)
        # Climb the ladder of weights until neither neighbour is better.
        weight = self.work.rivals[name]
        while True:
            place = WEIGHTS.index(weight)
            best = self._best(name, WEIGHTS[max(place - 1, 0) : place + 2])
            if best == weight:
                return Method(name, best)
            weight = best

    def line(self, method: Method) -> str:
        if method == NOT_TUNED:
            cells = [f"{score:.1f}" for score in self.scores(method, SEEDS[0])]
        else:
            columns = zip(*(self.scores(method, seed) for seed in SEEDS), strict=True)
            cells = [f"{statistics.mean(c):.2f} ± {statistics.stdev(c):.2f}" for c in columns]
        name = method.name if method.weight is None else f"{method.name}, {method.weight:g}"
        return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=list(WORK), help=f"of {', '.join(WORK)}")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path, default=Path("build/fine-tuning"))
    parser.add_argument("--only", nargs="+", help="the methods to run")
    parser.add_argument("--cost", action="store_true", help="measure time and memory instead")
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in given.work:
        work = WORK[name](given.data_dir)
        if given.cost:
            cost.report(name, work)
            continue
        runs = Runs(work, given.out / name)
        print(f"\n| {name} | {' | '.join(work.columns)} |\n{'| --- ' * (len(work.columns) + 1)}|")
        for method in given.only or [NOT_TUNED.name, PLAIN, AVERAGED, *work.rivals, OURS, GRAM]:
            print(runs.line(runs.tuned(method)), flush=True)


if __name__ == "__main__":
    main()
