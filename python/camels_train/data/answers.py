"""What `predict` and `top_k` return."""

from typing import NamedTuple, Self

from torch import Tensor


class Answers:
    """A named tuple with ``known`` beside its fields, so that it unpacks without that.

    Attributes:
        known: For each input, higher the more it is like those learned. None if the model cannot
            tell, as that of `camels train` cannot.
    """

    known: Tensor | None = None

    def with_known(self, known: Tensor | None) -> Self:
        self.known = known
        return self


class _Prediction(NamedTuple):
    labels: list[str]
    confidence: Tensor  # the softmax of the chosen class
    embeddings: Tensor  # unit rows


class Prediction(_Prediction, Answers):
    """A rejected input has the label "" and a confidence of NaN."""


class _Ranking(NamedTuple):
    labels: list[list[str]]
    confidence: Tensor  # (inputs, k)
    embeddings: Tensor


class Ranking(_Ranking, Answers):
    """The likeliest classes of each input, the best first. Rejected ones are as in `Prediction`."""


class _Estimate(NamedTuple):
    values: Tensor  # in the target's own units
    embeddings: Tensor


class Estimate(_Estimate, Answers):
    """What a model with a numeric target predicts. A rejected input has the value NaN."""


class _Tagged(NamedTuple):
    labels: list[list[str]]  # those that reach the threshold, the likeliest first
    probabilities: Tensor  # (inputs, tags), in the order of the model's classes
    embeddings: Tensor


class Tagged(_Tagged, Answers):
    """What a model of tags predicts. A rejected input has none, and NaN as its probabilities."""
