"""The learner as scikit-learn estimators."""

import re
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from camels_train.data import InMemory, parsers
from camels_train.data.inputs import Array
from camels_train.data.labels import Labels
from camels_train.data.tags import cells_of
from camels_train.data.targets import Tags
from camels_train.learner import changes, summary
from camels_train.learner.estimator_base import Estimator


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """A classifier that keeps learning: a closed-form head, on an encoder for images and text.

    After any calls of `partial_fit`, it answers about as if fitted on all rows at once. New
    classes may come at any time. ``X`` is an array, a data frame, or a list of texts, image paths
    or PIL images. Unless it adapts, it stores no sample.

    Args:
        encoder: A model's name or folder, a SentenceTransformer, or your own module or function
            from a batch of inputs to embeddings. By default, images and text get a small
            pretrained model, and numbers none.
        layers: ``"last"`` gives the head only a pretrained encoder's own embedding.
        random_features: The head's size. Its bytes grow with the square.
        class_weights: ``"equal"``, ``"by-size"``, or ``"auto"``: by size for a table's columns.
        adapt: Lets the encoder's last stage learn too, under an anchor. This stores samples.
        buffer: With ``adapt``, the samples stored for replay.
        epochs: With ``adapt``, the passes over each call's rows.
        lr: With ``adapt``, the learning rate. 0 sets it by the size of the weights.
        lambda_anchor: With ``adapt``, the anchor's weight.
        image_size: The side that images are brought to. 0 is the encoder's own.
        image_root: The folder from which a data frame's paths of images may be read.
        text_column: A data frame's column of text, which is then the whole input.
        text_columns: Columns to read as text, whatever they look like. The others count too.
        text_backbone: The encoder of text in a data frame that has images too.
        category_columns: Columns to read as categories, whatever they look like.
        number_columns: Columns to read as numbers, even if they look like ids.
        id_column: A data frame's column of ids, which tell new rows from known ones.
        known_rows: For rows that equal learned ones: ``"skip"``, ``"learn"``, or ``"auto"``, which
            tells an overlap from real repeats.
        min_category_rows: The rows that must share a category for it to be stored and learned.
        half_life: For data that drifts: a row counts half once this many have followed it.
        device: Where the encoder runs.
        random_state: Seeds the head's random features, and the batches.

    Attributes:
        classes_: The classes so far, sorted.
        notes_: What was understood of the latest data.

    Example:
        >>> model = Classifier(random_features=64).fit([[0, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> model.partial_fit([[1, 1]] * 20, ["c"] * 20).predict([[0, 1], [1, 1]]).tolist()
        ['b', 'c']
    """

    _target = "classes"

    def __init__(
        self,
        encoder: Any = None,
        *,
        layers: Literal["several", "last"] = "several",
        random_features: int = 3072,
        class_weights: Literal["auto", "equal", "by-size"] = "auto",
        adapt: bool = False,
        buffer: int = 2000,
        epochs: int = 3,
        lr: float = 0.0,
        lambda_anchor: float = 8.0,
        image_size: int = 0,
        image_root: str = "",
        text_column: str = "",
        text_columns: Sequence[str] = (),
        text_backbone: str = "",
        category_columns: Sequence[str] = (),
        number_columns: Sequence[str] = (),
        id_column: str = "",
        known_rows: Literal["auto", "skip", "learn"] = "auto",
        min_category_rows: int = 5,
        half_life: float = 0.0,
        device: str = "cpu",
        random_state: Any = 0,
    ) -> None:
        self.encoder = encoder
        self.layers = layers
        self.random_features = random_features
        self.class_weights = class_weights
        self.adapt = adapt
        self.buffer = buffer
        self.epochs = epochs
        self.lr = lr
        self.lambda_anchor = lambda_anchor
        self.image_size = image_size
        self.image_root = image_root
        self.text_column = text_column
        self.text_columns = text_columns
        self.text_backbone = text_backbone
        self.category_columns = category_columns
        self.number_columns = number_columns
        self.id_column = id_column
        self.known_rows = known_rows
        self.min_category_rows = min_category_rows
        self.half_life = half_life
        self.device = device
        self.random_state = random_state

    @property
    def classes_(self) -> Array:
        return np.sort(self._values())

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, *, sample_weight: Any = None
    ) -> Self:
        """Learns further rows and classes, without the earlier ones. Bad input changes nothing.

        ``classes`` is there for code that declares them. It is not needed, and has no effect.
        """
        self._learn(X, y, sample_weight)
        return self

    def retire(self, label: Any) -> Self:
        """Never answers that class again. Its rows stay in the sums, until `forget` gets them."""
        check_is_fitted(self)
        record = self._change(lambda own: changes.retire(own, _name(label)))
        self.notes_ = list(summary.sentences(record))
        return self

    def rename(self, old: Any, new: Any) -> Self:
        """Renames a class, or joins it to ``new`` if that exists."""
        check_is_fitted(self)
        record = self._change(lambda own: changes.rename(own, _name(old), _name(new)))
        self.notes_ = list(summary.sentences(record))
        return self

    def predict_proba(self, X: Any) -> Array:
        """Calibrated probabilities, with a column for each of `classes_`."""
        probabilities = self._answer(X).values.double().softmax(dim=1).numpy()
        return probabilities[:, self._values().argsort()]

    def predict(self, X: Any) -> Array:
        likeliest: Array = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def _labelled(self, x: Any, y: Array) -> InMemory:
        check_classification_targets(y)
        values, codes = np.unique(y, return_inverse=True)
        names = list(map(_name, values.tolist()))
        return InMemory((x, codes), labels=Labels(names, codes, "y[{}]".format))

    def _values(self) -> Array:
        """The classes in the head's order, and in the labels' own type if that holds them all."""
        names, label_type = np.array(self.learner_.classes), self.learner_.label_type
        if label_type != "U":
            if set(names) <= {"False", "True"}:
                return np.asarray(names == "True")
            if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name, re.ASCII) for name in names):
                return names.astype(np.float64 if label_type == "f" else np.int64)
        return names


class Tagger(Classifier):
    """Like `Classifier`, for any number of tags in each row. It cannot adapt.

    ``y`` has a list of tags for each row, or is a matrix or a data frame of 0 and 1. `predict`
    gives lists, and `score` the micro F1.

    Example:
        >>> model = Tagger(random_features=64).fit([[0, 1], [1, 1]] * 20, [["a"], ["a", "b"]] * 20)
        >>> [sorted(tags) for tags in model.predict([[1, 1], [0, 1]])]
        [['a', 'b'], ['a']]
    """

    _target = "tags"

    def __sklearn_tags__(self) -> Any:
        """Or else cross-validation would try to stratify by the lists."""
        tags = super().__sklearn_tags__()
        tags.estimator_type = None
        return tags

    @property
    def threshold_(self) -> float:
        """The probability from which a row has a tag."""
        assert isinstance(self.learner_.target, Tags)
        return self.learner_.target.threshold

    def predict_proba(self, X: Any) -> Array:
        """Each tag's own probability, with a column for each of `classes_`."""
        return self._answer(X).values.sigmoid().numpy()[:, self._values().argsort()]

    def predict(self, X: Any) -> Any:
        tags = self.classes_
        return [tags[row].tolist() for row in self.predict_proba(X) >= self.threshold_]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        truth = self._tag_lists(self._labels(y)).of_each_sample()
        given = ({*map(_name, tags)} for tags in self.predict(X))
        pairs = zip(given, map(set, truth), strict=True)
        counts = [(2 * len(own & tags), len(own) + len(tags)) for own, tags in pairs]
        right, most = np.average(counts, axis=0, weights=sample_weight)
        return float(right / most) if most else 1.0

    def _labels(self, y: Any) -> Array:
        return np.fromiter(cells_of(y), object)

    def _tag_lists(self, y: Array) -> Labels:
        known = self.learner_.classes if self.__sklearn_is_fitted__() else ()
        found = parsers.for_target("tags", True, known)(y.tolist(), "y", len(y))
        assert isinstance(found, Labels)
        return found

    def _labelled(self, x: Any, y: Array) -> InMemory:
        return InMemory((x, y.tolist()), labels=self._tag_lists(y))


class Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    """Like `Classifier`, for one numeric target.

    Args:
        keep_outliers: Learns a target even if it is far from all others, and does not stop.

    The other arguments are those of `Classifier`.
    """

    _target = "regression"

    def __init__(
        self,
        encoder: Any = None,
        *,
        layers: Literal["several", "last"] = "several",
        random_features: int = 3072,
        keep_outliers: bool = False,
        image_size: int = 0,
        image_root: str = "",
        text_column: str = "",
        text_columns: Sequence[str] = (),
        text_backbone: str = "",
        category_columns: Sequence[str] = (),
        number_columns: Sequence[str] = (),
        id_column: str = "",
        known_rows: Literal["auto", "skip", "learn"] = "auto",
        min_category_rows: int = 5,
        half_life: float = 0.0,
        device: str = "cpu",
        random_state: Any = 0,
    ) -> None:
        self.encoder = encoder
        self.layers = layers
        self.random_features = random_features
        self.keep_outliers = keep_outliers
        self.image_size = image_size
        self.image_root = image_root
        self.text_column = text_column
        self.text_columns = text_columns
        self.text_backbone = text_backbone
        self.category_columns = category_columns
        self.number_columns = number_columns
        self.id_column = id_column
        self.known_rows = known_rows
        self.min_category_rows = min_category_rows
        self.half_life = half_life
        self.device = device
        self.random_state = random_state

    def predict(self, X: Any) -> Array:
        outputs = self._answer(X).values
        return self.learner_.target.decode(outputs).numpy()


def _name(label: Any) -> str:
    """As in a file, 3.0 is the class 3."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)
