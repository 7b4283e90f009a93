"""A model's outputs, as a response gives them."""

from typing import Any

from torch import Tensor

from camels_train.data.targets import Classes
from camels_train.errors import UserError
from camels_train.predictor import Predictor
from camels_train.serving.http.schemas import Answer, Predict


def answers(model: Predictor, x: Any, asked: Predict) -> list[Answer]:
    """Each has only the fields that were asked for, and that the model has."""
    has_classes = isinstance(model.target, Classes)
    if asked.top_k and not has_classes:
        raise UserError("top_k ranks classes, and this model predicts a number.")
    threshold = None if asked.reject is None else model.known_threshold(asked.reject)
    outputs = model.answer(model.read_query(x, {}))
    decoded = model.target.decode(outputs.values)
    if has_classes:
        found = _ranked(decoded, model.classes, asked.top_k)
    else:
        found = [{"value": value} for value in decoded.tolist()]
    if outputs.known is not None:
        for answer, known in zip(found, outputs.known.tolist(), strict=True):
            answer["known"] = known
            if threshold is not None and known < threshold:
                answer["label" if has_classes else "value"] = None
    if asked.embeddings:
        for answer, embedding in zip(found, outputs.embeddings.tolist(), strict=True):
            answer["embedding"] = embedding
    return [Answer(**answer) for answer in found]


def _ranked(probabilities: Tensor, classes: list[str], top_k: int | None) -> list[dict[str, Any]]:
    ranking = probabilities.sort(dim=1, descending=True, stable=True)
    confidences, places = (each[:, : top_k or 1].tolist() for each in ranking)
    found = []
    for own_places, own_confidences in zip(places, confidences, strict=True):
        top: list[dict[str, Any]] = [
            {"label": classes[place], "confidence": confidence}
            for place, confidence in zip(own_places, own_confidences, strict=True)
        ]
        found.append(top[0] | ({"top": top} if top_k else {}))
    return found
