"""Tags on NLU++, beside one-against-rest logistic regression on the same encoder."""

import argparse
import json
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

from camels_train import Tagger
from real_work.embedded import as_for_the_head
from real_work.kept import embeddings

_PAIRS = 10  # of its twenty folds
_FOR_TUNING = 8  # the pair on which our defaults were chosen. It is never scored here.
_STRENGTHS, _THRESHOLDS = (10, 100, 1000, 10_000), np.arange(0.05, 0.8, 0.025)


def _logistic(x: np.ndarray, y: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Its penalty and its threshold are those with the best micro F1 in cross-validation."""
    folds, trials = KFold(4, shuffle=True, random_state=0), []
    for strength in _STRENGTHS:
        model = OneVsRestClassifier(LogisticRegression(C=strength, max_iter=300))
        chances = cross_val_predict(model, x, y, cv=folds, method="predict_proba")
        for threshold in _THRESHOLDS:
            given = chances >= threshold
            trials.append(((given & (y > 0)).sum() / (given.sum() + y.sum()), threshold, model))
    _, threshold, model = max(trials, key=lambda trial: trial[0])
    return np.asarray(model.fit(x, y).predict_proba(scored) >= threshold)


def _ours(x: np.ndarray, tags: list[list[str]], scored: np.ndarray, stages: int) -> list[list[str]]:
    model = Tagger()
    for rows in np.array_split(np.arange(len(x)), stages):
        model.partial_fit(x[rows], [tags[row] for row in rows])
    found: list[list[str]] = model.predict(scored)
    return found


def measure(folder: Path, is_small: bool) -> None:
    """Each pair of folds is in turn the test data, or with ``is_small`` the training data."""
    folds = [json.loads((folder / f"fold{n}.json").read_bytes()) for n in range(2 * _PAIRS)]
    records = [record for fold in folds for record in fold]
    pairs = np.array([number // 2 for number, fold in enumerate(folds) for _ in fold])
    x, tags = embeddings(r["text"] for r in records), [r.get("intents", []) for r in records]
    layers = as_for_the_head(r["text"] for r in records)
    marks = MultiLabelBinarizer().fit(tags)
    y = marks.transform(tags)

    truth = []
    answers: dict[str, list[np.ndarray]] = defaultdict(list)
    for pair in sorted(set(range(_PAIRS)) - {_FOR_TUNING}):
        is_learned = (pairs == pair) == is_small
        is_scored = ~is_learned & (pairs != _FOR_TUNING)
        own = [tags[row] for row in np.flatnonzero(is_learned)]
        truth.append(y[is_scored])
        for name, stages in [("ours", 1), ("ours in 4 stages", 4)]:
            given = _ours(layers[is_learned], own, layers[is_scored], stages)
            answers[name].append(marks.transform(given))
        answers["logistic regression"].append(_logistic(x[is_learned], y[is_learned], x[is_scored]))
    for name, found in answers.items():
        both = np.concatenate(truth), np.concatenate(found)
        micro, macro = (100 * f1_score(*both, average=each) for each in ("micro", "macro"))
        print(f"{folder.name}, {is_learned.sum()} rows, {name}: {micro:.1f}, macro {macro:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    root = parser.parse_args().data_dir / "nlupp" / "data"
    warnings.simplefilter("ignore")  # of tags that a fold lacks
    for domain in ("banking", "hotels"):
        for is_small in (True, False):
            measure(root / domain, is_small)
