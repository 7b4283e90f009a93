"""The kinds of input. A new one is a subclass of `Input` that is named in `KINDS`."""

from camels_train.learner.inputs.base import Choice, Input
from camels_train.learner.inputs.images import Images
from camels_train.learner.inputs.joined import Joined
from camels_train.learner.inputs.numbers import Columns, Embeddings
from camels_train.learner.inputs.own import OwnFunction, OwnModule
from camels_train.learner.inputs.text import Text

__all__ = ["KINDS", "Choice", "Input"]

# The first that takes the data is chosen.
KINDS: dict[str, type[Input]] = {
    each.kind: each for each in (Joined, Text, OwnModule, OwnFunction, Images, Embeddings, Columns)
}
