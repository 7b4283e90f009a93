"""The rival of a run that keeps no rows: kept embeddings, with logistic regression."""

import functools
from collections.abc import Iterable

import numpy as np
import pandas as pd
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

from camels_train.config.fitting import DEFAULT_BACKBONES

_STRENGTHS = (1, 10, 100, 1000)
_embedded: dict[str, np.ndarray] = {}


@functools.cache
def encoder() -> SentenceTransformer:
    return SentenceTransformer(DEFAULT_BACKBONES["text"], device="cpu")


def embeddings(texts: Iterable[str]) -> np.ndarray:
    """Each text is embedded once."""
    texts = list(texts)
    if new := [text for text in dict.fromkeys(texts) if text not in _embedded]:
        _embedded.update(zip(new, encoder().encode(new, batch_size=64), strict=True))
    return np.stack([_embedded[text] for text in texts])


class Kept:
    """Its penalty is tuned on ``validation``. Frames have the columns text and label."""

    def __init__(self, rows: pd.DataFrame, validation: pd.DataFrame) -> None:
        self.x, self.y = embeddings(rows["text"]), rows["label"].to_numpy(str)
        models = [LogisticRegression(C=c, max_iter=1000).fit(self.x, self.y) for c in _STRENGTHS]
        x, y = embeddings(validation["text"]), validation["label"].to_numpy(str)
        self.model = max(models, key=lambda each: each.score(x, y))

    def refit(self) -> None:
        self.model.fit(self.x, self.y)

    def predict(self, texts: Iterable[str]) -> np.ndarray:
        return np.asarray(self.model.predict(embeddings(texts)))

    def known(self, texts: Iterable[str]) -> np.ndarray:
        return nearest(embeddings(texts), self.x)

    def threshold(self, rate: float) -> float:
        """By each kept row's cosine to the nearest other."""
        cosines = self.x @ self.x.T
        np.fill_diagonal(cosines, -1)
        return float(np.quantile(cosines.max(axis=1), rate))

    @property
    def nbytes(self) -> int:
        return int(self.x.nbytes + self.model.coef_.nbytes)


def nearest(x: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Each row's cosine to the nearest kept one."""
    return np.asarray((x @ kept.T).max(axis=1))
