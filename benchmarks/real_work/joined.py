"""Text with columns, on the clothing reviews, beside models on the same embeddings and columns."""

import argparse
import tempfile
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import camels_train
from camels_train.learner.inputs import joined
from real_work.kept import embeddings

_TEXTS, _SEEDS = ["Title", "Review Text"], (0, 1, 2)
# Each label, with the columns that would give it away.
_TASKS = {"Recommended IND": [], "Rating": [], "Department Name": ["Class Name", "Clothing ID"]}
_RIVALS = {
    "logistic regression": (LogisticRegression(max_iter=1000), {"C": [0.1, 0.3, 1, 3, 10, 30]}),
    "gradient boosting": (
        HistGradientBoostingClassifier(max_features=0.3, max_bins=32, random_state=0),
        {"learning_rate": [0.03, 0.1], "max_leaf_nodes": [4, 8, 31]},
    ),
}


def _features(train: pd.DataFrame, test: pd.DataFrame) -> list[np.ndarray]:
    columns = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    ).fit(train.drop(columns=_TEXTS))
    return [
        np.hstack(
            [
                *(embeddings(frame[name].fillna("").str.strip()) for name in _TEXTS),
                columns.transform(frame.drop(columns=_TEXTS)),
            ]
        )
        for frame in (train, test)
    ]


def _remembered(encoder: Any, texts: list[str]) -> torch.Tensor:
    """Saves an hour: each text is embedded once, for all runs and for the rivals."""
    return torch.from_numpy(embeddings(texts)).double()


@mock.patch.object(joined, "_embedded", _remembered)
def _ours(stages: list[pd.DataFrame], test: pd.DataFrame, **settings: Any) -> tuple[float, float]:
    """The accuracy and the log loss. The label is the last column."""
    with tempfile.TemporaryDirectory() as run:
        camels_train.fit(run, stages[0], label_column=test.columns[-1], **settings)
        for stage in stages[1:]:
            camels_train.learn(run, stage)
        model = camels_train.Classifier.load(run)
    chances, y = model.predict_proba(test), test.iloc[:, -1]
    accuracy = (model.classes_[chances.argmax(axis=1)] == y).mean()
    return 100 * accuracy, log_loss(y, chances, labels=model.classes_)


def _with_noise(frame: pd.DataFrame) -> pd.DataFrame:
    """A text and three columns that say nothing about the label."""
    random = np.random.default_rng(len(frame))
    noise = {name: random.normal(size=len(frame)) for name in "abc"}
    noise["comment"] = random.permutation(frame["Review Text"].to_numpy())
    return pd.DataFrame(noise, frame.index).join(frame)


def measure(train: pd.DataFrame, test: pd.DataFrame, label: str) -> None:
    def show(name: str, scores: list[tuple[float, float]]) -> None:
        accuracy, loss = map(fmean, zip(*scores, strict=True))
        print(f"{label}, {name}: {accuracy:.1f}%, log loss {loss:.3f}", flush=True)

    inputs = [name for name in train if name not in (label, *_TASKS[label])]
    train, test = (frame.dropna(subset=label)[[*inputs, label]] for frame in (train, test))
    show("ours", [_ours([train], test, seed=seed) for seed in _SEEDS])
    thirds = [train.iloc[rows] for rows in np.array_split(np.arange(len(train)), 3)]
    show("ours in 3 stages", [_ours(thirds, test)])
    show("ours with useless inputs", [_ours([_with_noise(train)], _with_noise(test))])
    texts = [frame[[*_TEXTS, label]] for frame in (train, test)]
    show("ours on the texts alone", [_ours(texts[:1], texts[1], class_weights="by-size")])
    x, scored = _features(train[inputs], test[inputs])
    for name, (model, grid) in _RIVALS.items():
        fifth = ShuffleSplit(1, test_size=0.2, random_state=0)
        search = GridSearchCV(model, grid, cv=fifth).fit(x, train[label])
        loss = log_loss(test[label], search.predict_proba(scored), labels=search.classes_)
        show(name, [(100 * search.score(scored, test[label]), loss)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    folder = parser.parse_args().data_dir / "clothing"
    warnings.simplefilter("ignore")  # of the categories that only the test rows have
    learned, scored = (pd.read_csv(folder / f"{n}.csv", index_col=0) for n in ("val", "test"))
    for each in _TASKS:
        measure(learned, scored, each)
