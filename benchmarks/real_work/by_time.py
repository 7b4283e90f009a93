"""The methods for tables in time order. Each block is predicted before it is learned."""

import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import camels_train

_BLOCKS, _TEST_BLOCKS = 10, 2


class Stream(NamedTuple):
    blocks: list[pd.DataFrame]
    label: str
    settings: dict[str, Any]
    scored: slice  # of the blocks that are predicted

    @property
    def is_numeric(self) -> bool:
        return "target" in self.settings

    def score(self, block: pd.DataFrame, predicted: Any) -> float:
        errors = np.asarray(predicted, float) - block[self.label].to_numpy()
        return float(np.abs(errors).mean() if self.is_numeric else 100 * (errors == 0).mean())

    def figures(self, scores: list[float]) -> dict[str, float]:
        return {"score": fmean(scores[self.scored]), "every block": fmean(scores)}


def load(name: str, root: Path, validating: bool) -> Stream:
    if name == "taxi fares":
        frame = pd.read_csv(root / "taxis" / "taxis.csv", parse_dates=["pickup", "dropoff"])
        frame = frame.sort_values("pickup").drop(columns=["tip", "tolls", "total"])
        label, settings = "fare", {"target": "regression", "time_column": "pickup"}
    else:
        frame, label, settings = pd.read_csv(root / "electricity" / "elec.csv"), "class", {}
    blocks = [frame.iloc[rows] for rows in np.array_split(np.arange(len(frame)), _BLOCKS)]
    if validating:
        return Stream(blocks[:-_TEST_BLOCKS], label, settings, slice(None))
    return Stream(blocks, label, settings, slice(-_TEST_BLOCKS, None))


def frozen(stream: Stream, seed: int, **settings: Any) -> dict[str, float]:
    first, *later = stream.blocks
    settings |= stream.settings
    with tempfile.TemporaryDirectory() as run:
        camels_train.fit(run, first, label_column=stream.label, seed=seed, **settings)
        scores = [camels_train.learn(run, block)["ahead"]["score"] for block in later]
    return stream.figures(scores if stream.is_numeric else [100 * score for score in scores])


def derpp(stream: Stream, seed: int, **settings: Any) -> dict[str, float]:
    """By `camels train`, with room for every row."""
    results = camels_train.train(
        stream.blocks[:-1],
        test=stream.blocks[1:],
        method="derpp",
        buffer=sum(map(len, stream.blocks)),
        label_column=stream.label,
        seed=seed,
        time_order="time_column" not in stream.settings,  # so that no block shapes an earlier one
        **stream.settings,
        **settings,
    )
    matrix, scale = ("error_matrix", 1) if stream.is_numeric else ("accuracy_matrix", 100)
    return stream.figures([scale * row[stage] for stage, row in enumerate(results[matrix])])


def boosting(
    stream: Stream, seed: int, half_life: float = np.inf, **settings: Any
) -> dict[str, float]:
    """Refitted on all the past. It gets the times as `fit` derives them."""
    x = pd.concat(stream.blocks)
    y = x.pop(stream.label)
    if stream.is_numeric:
        start, end = x.pop("pickup"), x.pop("dropoff")
        x = x.astype(dict.fromkeys(x.select_dtypes("str"), "category"))
        x = x.assign(
            seconds=(end - start).dt.total_seconds(), hour=start.dt.hour, day=start.dt.dayofweek
        )
    kind = HistGradientBoostingRegressor if stream.is_numeric else HistGradientBoostingClassifier
    scores, past = [], len(stream.blocks[0])
    for block in stream.blocks[1:]:
        weights = None if half_life == np.inf else 0.5 ** (np.arange(past)[::-1] / half_life)
        model = kind(random_state=seed, **settings).fit(x.iloc[:past], y.iloc[:past], weights)
        scores.append(stream.score(block, model.predict(x.iloc[past : past + len(block)])))
        past += len(block)
    return stream.figures(scores)
