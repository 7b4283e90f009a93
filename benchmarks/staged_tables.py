"""What a table loses by being learned in stages that are unlike each other.

python benchmarks/staged_tables.py random
python benchmarks/staged_tables.py letter --data-dir data
python benchmarks/staged_tables.py changes --data-dir data
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd

from camels_train import Classifier
from random_tables import TWISTS, Table, random_table

_SEEDS, _LETTER_ROWS = 5, 16_000


def fitted(stages: list[pd.DataFrame], features: int = 3072) -> Classifier:
    model = Classifier(random_features=features)
    for stage in stages:
        model.partial_fit(stage.drop(columns="label"), stage["label"])
    return model


def accuracy(model: Classifier, test: pd.DataFrame) -> float:
    return 100 * float(model.score(test.drop(columns="label"), test["label"]))


def score(stages: list[pd.DataFrame], test: pd.DataFrame, features: int) -> float:
    return accuracy(fitted(stages, features), test)


def random_tables() -> None:
    print("| twist | mean change | worst change |\n| --- | --- | --- |")
    for twist in TWISTS:
        changes = []
        for table in (random_table(twist, seed, test_rows=8000) for seed in range(10, 10 + _SEEDS)):
            at_once = score([table.whole], table.test, 512)
            orders = table.stages, table.stages[::-1]
            changes += [score(stages, table.test, 512) - at_once for stages in orders]
        print(f"| {twist} | {fmean(changes):+.1f} | {min(changes):+.1f} |", flush=True)


def letter_tables(path: Path) -> Iterator[tuple[str, Table]]:
    """The test rows are changed as the training rows are."""
    frame = pd.read_csv(path).rename(columns={"Letter": "label"})
    columns, draws = frame.columns.drop("label"), np.random.default_rng(0).random(len(frame))
    frame[columns] = frame[columns].astype(float)

    def split(changed: pd.DataFrame, stage: np.ndarray) -> Table:
        stages = changed[:_LETTER_ROWS].groupby(stage[:_LETTER_ROWS])
        return Table([rows for _, rows in stages], changed[_LETTER_ROWS:])

    ranks = frame[columns[7]].rank(method="first", pct=True).to_numpy()
    yield "sorted by a column, in five stages", split(frame, np.ceil(5 * ranks))
    for share in (0.5, 0.9):
        still = frame.copy()
        still.loc[draws < share, columns[7:9]] = 7 + (frame[columns[7:9]] - 7) / 100
        yield f"two columns nearly still in the first {share:.0%}", split(still, draws >= share)
    for stages, factor in [(2, 5), (10, 1.5)]:
        grown, stage = frame.copy(), (draws * stages).astype(int)
        grown[columns[6:9]] *= (factor**stage)[:, None]
        yield f"three columns grow {factor}-fold with each of {stages} stages", split(grown, stage)


def letter(root: Path) -> None:
    print("| Letter Recognition | in stages | at once |\n| --- | --- | --- |")
    for name, table in letter_tables(root / "letter" / "letter.csv"):
        staged, at_once = (score(s, table.test, 3072) for s in (table.stages, [table.whole]))
        print(f"| {name} | {staged:.1f} | {at_once:.1f} |", flush=True)


def changes(root: Path) -> None:
    frame = pd.read_csv(root / "letter" / "letter.csv").rename(columns={"Letter": "label"})
    train, test = frame[:_LETTER_ROWS], frame[_LETTER_ROWS:]
    gone = train.sample(frac=0.3, random_state=0)
    print(
        "| Letter Recognition, in two halves | merged | then 30% forgotten |\n| --- | --- | --- |"
    )
    whole, rest = (score([rows], test, 3072) for rows in (train, train.drop(gone.index)))
    print(f"| a fit on the right rows | {whole:.1f} | {rest:.1f} |", flush=True)
    for name, rows in [
        ("at random", train),
        ("by class", train.sort_values("label")),
        ("by a column", train.sort_values(train.columns[8])),
    ]:
        model = fitted([rows[: len(rows) // 2]]).merge(fitted([rows[len(rows) // 2 :]]))
        merged = accuracy(model, test)
        model.forget(gone.drop(columns="label"), gone["label"])
        print(f"| {name} | {merged:.1f} | {accuracy(model, test):.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["random", "letter", "changes"])
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(read as|Left out)")
    if arguments.work == "random":
        random_tables()
    elif arguments.work == "letter":
        letter(arguments.data_dir)
    else:
        changes(arguments.data_dir)
