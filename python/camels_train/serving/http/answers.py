"""A model's answers, as a response gives them."""

import math
from typing import Any

from camels_train.data.answers import Estimate, Ranking, Tagged
from camels_train.data.targets import Classes, Tags
from camels_train.errors import UserError
from camels_train.predictor import Predictor
from camels_train.serving.http.schemas import Answer, Predict


def answers(model: Predictor, x: Any, asked: Predict) -> list[Answer]:
    """Each has only the fields that were asked for, and that the model has."""
    result: Ranking | Tagged | Estimate
    if isinstance(model.target, Classes):
        result = model.top_k(x, asked.top_k or 1, reject=asked.reject)
        found = _ranked(result, with_top=asked.top_k is not None)
    elif isinstance(model.target, Tags):
        tagged = model.predict(x, reject=asked.reject)
        assert isinstance(tagged, Tagged)
        result, found = tagged, _tagged(tagged, model.classes, asked.top_k)
    elif asked.top_k:
        raise UserError("top_k ranks classes, and this model predicts a number.")
    else:
        estimate = model.predict(x, reject=asked.reject)
        assert isinstance(estimate, Estimate)
        result = estimate
        found = [{"value": None if math.isnan(each) else each} for each in result.values.tolist()]
    if result.known is not None:
        for answer, known in zip(found, result.known.tolist(), strict=True):
            answer["known"] = known
    if asked.embeddings:
        for answer, embedding in zip(found, result.embeddings.tolist(), strict=True):
            answer["embedding"] = embedding
    return [Answer(**answer) for answer in found]


def _tagged(tagged: Tagged, tags: list[str], top_k: int | None) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for own, chances in zip(tagged.labels, tagged.probabilities.tolist(), strict=True):
        if math.isnan(chances[0]):  # it was rejected
            found.append({"labels": None, "probabilities": None})
            continue
        likeliest = sorted(zip(tags, chances, strict=True), key=lambda pair: -pair[1])[:top_k]
        found.append({"labels": own, "probabilities": dict(likeliest)})
    return found


def _ranked(ranking: Ranking, with_top: bool) -> list[dict[str, Any]]:
    found = []
    for labels, confidences in zip(ranking.labels, ranking.confidence.tolist(), strict=True):
        top: list[dict[str, Any]] = [
            {"label": label, "confidence": confidence}
            for label, confidence in zip(labels, confidences, strict=True)
            if not math.isnan(confidence)  # as it is for a rejected input
        ]
        best = top[0] if top else {"label": None, "confidence": None}
        found.append(best | ({"top": top} if with_top else {}))
    return found
