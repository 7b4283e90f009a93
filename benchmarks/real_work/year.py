"""A support router's year on Banking77, beside kept embeddings with logistic regression.

With --out, the files that docs/a-year.md names stay there, and so does the run.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median

import numpy as np
import pandas as pd

import camels_train
from real_work.cost import seconds
from real_work.kept import Kept, encoder

_REJECT, _SINGLE_ROWS = 0.05, 320
_JOINED, _JOINED_TO, _RETIRED = "card_delivery_estimate", "card_arrival", "age_limit"


class Year:
    """Writes each month's file, and keeps the rows that the model should then have."""

    def __init__(self, root: Path, out: Path, seed: int) -> None:
        train, self._test = (
            pd.read_csv(root / "banking77" / f"{part}.csv", header=0, names=["text", "label"])
            for part in ("train", "test")
        )
        train["text"] = train["text"].str.strip()
        train = train.drop_duplicates("text").sample(frac=1, random_state=seed)
        self._validation, self._unused = train[:1500], train[1500:]
        others = sorted(set(train["label"]) - {_JOINED, _JOINED_TO, _RETIRED})
        self.intents = [
            _JOINED,
            _JOINED_TO,
            _RETIRED,
            *np.random.default_rng(seed).permutation(others),
        ]
        self.out, self.run, self.rows = out, out / "router", train[:0]
        self._names: dict[str, str] = {}

    def fresh(self, intents: list[str], *, each: int = 0, count: int = 0) -> pd.DataFrame:
        own = self._unused[self._unused["label"].isin(intents)]
        taken = own.groupby("label").head(each) if each else own[:count]
        self._unused = self._unused.drop(taken.index)
        return taken.replace({"label": self._names})

    def file(self, name: str, rows: pd.DataFrame) -> Path:
        rows.to_csv(path := self.out / f"{name}.csv", index=False)
        return path

    def add(self, rows: pd.DataFrame) -> pd.DataFrame:
        self.rows = pd.concat([self.rows, rows])
        return rows

    def rename(self, old: str, new: str) -> None:
        self._names[old] = new
        self.rows = self.rows.replace({"label": self._names})

    def scored(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The validation rows and the test rows of today's classes."""
        parts = (each.replace({"label": self._names}) for each in (self._validation, self._test))
        validation, test = (each[each["label"].isin(self.rows["label"])] for each in parts)
        return validation, test


def live(year: Year, compare: Callable[[str], None]) -> None:
    run, first, later = year.run, year.intents[:50], year.intents[:60]

    def learn(name: str, rows: pd.DataFrame) -> None:
        print(camels_train.learn(run, year.file(name, rows)))

    january = year.file("january", year.add(year.fresh(first, each=15)))
    camels_train.fit(run, january, overwrite=True)
    print(f"a fresh run: {sum(megabytes(run, '*')):.1f} MB")
    compare("January: 50 intents of 15 rows")
    learn("february", year.add(year.fresh(first, count=200)))

    march = year.add(year.fresh(first, count=200))
    learn("march-misaligned", march.assign(label=np.roll(march["label"], 1)))
    print(camels_train.undo(run))
    learn("march", march)

    april = year.add(year.fresh(first, count=200))
    learn("april", april.assign(label=[*np.roll(april["label"][:30], 1), *april["label"][30:]]))
    learn("april-corrected", april[:30])
    learn("may", year.add(year.fresh(later[50:], each=20)))
    compare("May: a batch undone, 30 corrections, 10 new intents")

    print(camels_train.rename(run, _JOINED, _JOINED_TO))
    year.rename(_JOINED, _JOINED_TO)
    learn("july", year.add(year.fresh(later, count=200)))
    erased = year.rows.sample(20, random_state=0)
    asked = pd.concat([erased, year.fresh(later, count=2)])[["text"]]
    print(camels_train.forget(run, year.file("erase", asked)))
    year.rows = year.rows.drop(erased.index)
    compare("August: two intents joined, 20 rows erased")

    branch = year.add(year.fresh(year.intents[40:], each=28))
    camels_train.fit(year.out / "branch", year.file("branch", branch), overwrite=True)
    print(camels_train.merge(run, [run, year.out / "branch"], overwrite=True))
    print(camels_train.forget(run, class_name=_RETIRED))
    year.rows = year.rows[year.rows["label"] != _RETIRED]
    learn("december", year.add(year.fresh(year.intents[3:], count=3000 - len(year.rows))))
    compare("December: a branch merged, an intent retired")


def compared(year: Year, off_topic: list[str]) -> dict[str, tuple[float, float]]:
    validation, test = year.scored()
    model, rival = camels_train.Classifier.load(year.run), Kept(year.rows, validation)
    texts, threshold = list(test["text"]), rival.threshold(_REJECT)
    masks = {
        "accuracy": [each.predict(texts) == test["label"] for each in (model, rival)],
        "off-topic routed": [
            model.is_known(off_topic, _REJECT),
            rival.known(off_topic) >= threshold,
        ],
        "on-topic rejected": [~model.is_known(texts, _REJECT), rival.known(texts) < threshold],
    }
    shares = {name: [100 * np.asarray(m).mean() for m in both] for name, both in masks.items()}
    return {name: (first, second) for name, (first, second) in shares.items()}


def megabytes(run: Path, pattern: str) -> list[float]:
    return [path.stat().st_size / 1e6 for path in sorted(run.rglob(pattern)) if path.is_file()]


def print_bytes(run: Path, rival: Kept) -> None:
    print(f"kept embeddings: {rival.nbytes / 1e6:.1f} MB, without their encoder")
    print(f"the run: {sum(megabytes(run, '*')):.1f} MB, of which")
    print(f"  the encoder: {sum(megabytes(run, 'backbone/**/*')):.1f}")
    for kind in ("features", "sums", "stage"):
        print(f"  {kind}: {', '.join(f'{size:.2f}' for size in megabytes(run, kind + '-*'))}")


def print_times(year: Year) -> None:
    """Each side embeds the new row. The rival's time for that is not counted."""
    model, rival = camels_train.Classifier.load(year.run), Kept(year.rows, year.scored()[0])
    ours, theirs = [], []
    for text, label in year.fresh(year.intents[3:], count=_SINGLE_ROWS).itertuples(index=False):
        started = time.perf_counter()
        model.partial_fit([text], [label]).predict([text])
        ours.append(time.perf_counter() - started)
        if len(ours) % 40 == 0:
            theirs.append(seconds(rival.refit))
    print(
        f"one row, learned and answered in memory: {median(ours):.3f} s at the median, "
        f"{fmean(ours):.3f} s on average, {max(ours):.1f} s at most\n"
        f"refitting on {len(rival.y):,} embeddings: {median(theirs):.2f} s, "
        f"{median(theirs) / median(ours):.1f}x the median and {median(theirs) / fmean(ours):.1f}x "
        "the average"
    )
    batch, row = (year.fresh(year.intents[3:], count=count) for count in (200, 1))
    texts = list(batch["text"])
    own = seconds(partial(model.partial_fit, texts, batch["label"]))
    embedding = seconds(partial(encoder().encode, texts))
    print(f"200 rows in memory: {own:.1f} s, against {embedding + median(theirs):.1f} s")
    stored = seconds(partial(camels_train.learn, year.run, row))
    print(f"one row, with opening the run and storing it: {stored:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    clinc = json.loads((arguments.data_dir / "clinc150" / "data_full.json").read_bytes())
    off_topic = [text for text, _ in clinc["oos_test"]]
    found: dict[str, list[dict[str, tuple[float, float]]]] = {}

    def compare(year: Year, month: str) -> None:
        found.setdefault(month, []).append(compared(year, off_topic))

    with tempfile.TemporaryDirectory() as work:
        for seed in reversed(range(arguments.seeds)):
            out = arguments.out if arguments.out and seed == 0 else Path(work, str(seed))
            out.mkdir(parents=True, exist_ok=True)
            year = Year(arguments.data_dir, out, seed)
            live(year, partial(compare, year))
        for month, seeds in found.items():
            means = {name: np.mean([each[name] for each in seeds], axis=0) for name in seeds[0]}
            print(
                month,
                *(f"{name} {a:.1f} against {b:.1f}" for name, (a, b) in means.items()),
                sep="; ",
            )
        print_bytes(year.run, Kept(year.rows, year.scored()[0]))
        print_times(year)


if __name__ == "__main__":
    main()
