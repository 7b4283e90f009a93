"""How well `known` tells inputs that belong to no class, as AUROC in %."""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from camels_train import Classifier
from real_work.embedded import as_for_the_head
from real_work.kept import embeddings, nearest

_SEEDS, _INTENTS = 3, 50


def measure(train: pd.DataFrame, familiar: pd.Series, strange: pd.Series) -> list[float]:
    texts, count = [*familiar, *strange], len(familiar)
    model, x = (
        Classifier().fit(as_for_the_head(train["text"]), train["label"]),
        as_for_the_head(texts),
    )
    is_familiar = np.arange(len(x)) < count
    by_kept_rows = nearest(embeddings(texts), embeddings(train["text"]))
    scores = model.known(x), by_kept_rows, model.predict_proba(x).max(axis=1)
    alarms = 1 - model.is_known(x[:count], reject=0.05).mean()
    return [100 * each for each in (*(roc_auc_score(is_familiar, s) for s in scores), alarms)]


def show(name: str, runs: list[list[float]]) -> None:
    print(f"| {name} |", *(f"{each:.1f} |" for each in np.mean(runs, axis=0)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    root, columns = parser.parse_args().data_dir, ["text", "label"]
    print("| learned, and the unknown | `known` | nearest row | `confidence` | rejected at 5% |")
    print("| --- | --- | --- | --- | --- |")
    parts = json.loads((root / "clinc150" / "data_full.json").read_bytes())
    clinc = {name: pd.DataFrame(rows, columns=columns) for name, rows in parts.items()}
    off_topic = clinc["oos_test"]["text"]
    show(
        "CLINC150, and its out-of-scope queries",
        [measure(clinc["train"], clinc["test"]["text"], off_topic)],
    )

    train, test = (
        pd.read_csv(root / "banking77" / f"{part}.csv", header=0, names=columns)
        for part in ("train", "test")
    )
    for rows in (5, 10):
        near, far = [], []
        for seed in range(_SEEDS):
            intents = np.random.default_rng(seed).permutation(train["label"].unique())[:_INTENTS]
            own = (
                train[train["label"].isin(intents)].groupby("label").sample(rows, random_state=seed)
            )
            is_own = test["label"].isin(intents)
            near.append(measure(own, test["text"][is_own], test["text"][~is_own]))
            far.append(measure(own, test["text"][is_own], off_topic))
        show(f"{_INTENTS} intents of Banking77 with {rows} rows, and its other intents", near)
        show("the same, and CLINC150's out-of-scope queries", far)


if __name__ == "__main__":
    main()
