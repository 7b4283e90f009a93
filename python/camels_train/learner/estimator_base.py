"""What the estimators share: taking inputs, changing, and saving."""

import copy
import numbers
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from camels_train.config import fitting
from camels_train.config.options import changed
from camels_train.config.settings import FROM_PYTHON, DataSettings
from camels_train.data import InMemory, formats, parsers
from camels_train.data.inputs import Array, as_array
from camels_train.data.source import ForFit
from camels_train.data.table.header import key
from camels_train.errors import AlreadyLearned, NothingToUndo, UserError
from camels_train.learner import changes, forgetting, merging, saving, summary
from camels_train.learner.history import Record
from camels_train.learner.inputs.text import HANDED_IN
from camels_train.learner.learner import Learner
from camels_train.predictor import Outputs
from camels_train.store.fit_folder import FitFolder
from camels_train.store.lock import locked

_Path = str | os.PathLike[str]
_ESTIMATORS = {"classes": "Classifier", "tags": "Tagger", "regression": "Regressor"}
_FLAG_NAMES = {"encoder": "backbone", "random_state": "seed"}  # the others have their flag's name


class Estimator(BaseEstimator):  # type: ignore[misc]
    _target: ClassVar[str]
    encoder: Any
    image_root: Any
    random_state: Any
    layers = "last"  # of an estimator that was pickled before it had a choice
    learner_: Learner
    _undo: Callable[[], None] | None = None  # takes back the latest change

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Forgets all that it has learned, and then learns these rows."""
        before = dict(vars(self))
        try:
            for name in before:
                if name.endswith("_") or name == "_undo":
                    delattr(self, name)
            return self.partial_fit(X, y, sample_weight=sample_weight)
        except BaseException:
            self.__dict__ = before
            raise

    def partial_fit(self, X: Any, y: Any, *, sample_weight: Any = None) -> Self:
        """Learns further rows, without the earlier ones. Bad input changes nothing."""
        self._learn(X, y, sample_weight)
        return self

    def undo(self) -> Self:
        """Takes back the latest change since `fit` or `load`, unless that was `forget`."""
        check_is_fitted(self)
        if self._undo is None:
            raise NothingToUndo(
                "Nothing can be undone. Only the latest change can, unless it was fit or forget."
            )
        take_back, self._undo = self._undo, None
        take_back()
        return self

    def drop_undo(self) -> Self:
        """Frees what `undo` would need."""
        self._undo = None
        return self

    def forget(self, X: Any, y: Any = None, *, frozen: bool = False) -> Self:
        """Erases rows. `notes_` says how many were never learned, and those change nothing.

        Args:
            X: The rows, as they were learned.
            y: Their labels, which tell apart rows with equal inputs.
            frozen: Drops an encoder that has adapted, as that cannot forget.
        """
        check_is_fitted(self)
        x = self._inputs(X, reset=False)
        query = self.learner_.read_rows(x, self._reading(x))
        if y is not None:
            check_consistent_length(x, values := self._labels(y))
            given = self._labelled(x, values)
            query = replace(query, labels=given.labels.of_each_sample() if given.labels else values)
        with self.learner_.restored_on_failure():
            record = forgetting.forget(self.learner_, query, frozen)
        if record["rows"]:
            self._undo = None
        self.notes_ = list(summary.sentences(record))
        return self

    def merge(self, *others: Self) -> Self:
        """Takes in what estimators on the same encoder or columns have learned. They stay as is."""
        for each in (self, *others):
            check_is_fitted(each)
        if not others:
            raise UserError("Give one or more estimators to merge.")
        names = ["this estimator", *(f"others[{place}]" for place in range(len(others)))]
        learners = [copy.deepcopy(each.learner_) for each in (self, *others)]
        merged, record = merging.merge(list(map(merging.Run, names, learners)))
        before = self.learner_

        def take_back() -> None:
            self.learner_, self.notes_ = before, ["The merge was taken back."]

        self._undo = take_back
        self.learner_, self.notes_ = merged, list(summary.sentences(record))
        return self

    def known(self, X: Any) -> Array:
        """For each input a number that is higher the more it is like those learned."""
        known = self._answer(X).known
        assert known is not None
        return known.numpy()

    def is_known(self, X: Any, reject: float = 0.05) -> Array:
        """False for the least known inputs, and for about the share ``reject`` of familiar ones."""
        check_is_fitted(self)
        return self.known(X) >= self.learner_.known_threshold(reject)

    def _change(self, change: Callable[[Learner], Record]) -> Record:
        """Makes it whole or not at all, and so that it can be undone."""
        learner, steps = self.learner_, self.learner_.steps
        with learner.restored_on_failure() as bring_back:
            record = change(learner)

        def take_back() -> None:
            records = learner.history
            bring_back()
            self.notes_ = list(summary.sentences(changes.record_undo(learner, records)))

        if learner.steps > steps:
            self._undo = take_back
        return record

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy lacks what `undo` keeps."""
        return {name: value for name, value in super().__getstate__().items() if name != "_undo"}

    def embed(self, X: Any) -> Array:
        """The encoder's embeddings, scaled to unit length."""
        return self._answer(X).embeddings.numpy()

    def save(self, folder: _Path, *, overwrite: bool = False) -> None:
        """Writes a run that the commands open.

        If the estimator has learned on from the run in the folder, that run gains a stage. Any
        other run there is replaced only with ``overwrite``.
        """
        check_is_fitted(self)
        run = FitFolder(Path(folder).expanduser())
        with locked(run.path):
            if saving.continues(self.learner_, run):
                saving.add_stage(self.learner_, run)
            else:
                run.refuse_if_occupied(overwrite)
                saving.save_as_new_run(self.learner_, run)

    @classmethod
    def load(cls, folder: _Path, *, encoder: Any = None, device: str = "cpu") -> Self:
        """The newest stage of a run of `save` or of `camels fit`, ready to learn on.

        A run stores no code, so give ``encoder`` again if it was your own module or function.
        """
        run = FitFolder(Path(folder).expanduser())
        if not run.holds_a_run():
            raise UserError(f"{run.path} holds no run of `camels fit` or of an estimator.")
        learner = saving.StoredRun(run, str(device), encoder).newest()
        if learner.reading.target != cls._target:
            other = _ESTIMATORS[learner.reading.target]
            raise UserError(f"{run.path} holds a {other}. Use {other}.load.")
        flags = vars(learner.reading) | vars(learner.settings)
        estimator = cls()
        params = {name: flags[_FLAG_NAMES.get(name, name)] for name in estimator.get_params()}
        for name in fitting.COLUMN_LISTS & params.keys():
            params[name] = tuple(filter(None, params[name].split(",")))
        if params["encoder"] == HANDED_IN:  # that is no name by which `fit` could find it
            encoder = learner.network.encoder.model
        params["encoder"] = (params["encoder"] or None) if encoder is None else encoder
        estimator.set_params(**params)
        estimator.learner_ = learner
        learner.network.head.prepare()
        if not learner.inputs.columns and not learner.settings.backbone:
            estimator.n_features_in_ = learner.inputs.shape[0]
        return estimator

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_")

    def _labels(self, y: Any) -> Array:
        if parsers.are_tag_lists(y):
            raise UserError("y holds lists. A Tagger learns several tags for each row.")
        return _column(y)

    def _reading(self, x: Any) -> dict[str, Any]:
        return {"image_root": self.image_root} if self.image_root and formats.is_frame(x) else {}

    def _labelled(self, x: Any, y: Array) -> InMemory:
        return InMemory((x, check_array(y, ensure_2d=False, input_name="y")))

    def _learn(self, X: Any, y: Any, weights: Any) -> None:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        is_first = not self.__sklearn_is_fitted__()
        x = self._inputs(X, reset=is_first)
        values = self._labels(y)
        check_consistent_length(x, values)
        given = replace(self._labelled(x, values), weights=weights)
        settings, reading = self._settings(_label_name(x, y))
        if is_first:
            own_encoder = self.encoder if callable(self.encoder) else None
            for_fit = ForFit(has_tasks=False)
            learner, data = Learner.start(given, reading, settings, for_fit, own_encoder)
            # Later files may have that column's name, or any usual one.
            learner.reading = changed(learner.reading, label_column="")
            for note in data.source.left_out:
                warnings.warn(note, stacklevel=3)
            learner.partial_fit(data, settings)
        else:
            learner = self.learner_
            settings = changed(settings, seed=learner.settings.seed)
            try:
                data = learner.read(given, reading, settings)
            except AlreadyLearned as error:
                self.notes_ = [str(error)]
                return
            self._change(lambda own: own.partial_fit(data, settings))
        learner.label_type = learner.label_type or values.dtype.kind
        self.learner_, self.notes_ = learner, list(data.notes())

    def _settings(self, label: str) -> tuple[fitting.FitSettings, DataSettings]:
        params = self.get_params(deep=False)
        if not isinstance(self.random_state, numbers.Integral):
            params["random_state"] = int(check_random_state(self.random_state).randint(2**31))
        if callable(self.encoder):
            del params["encoder"]
        flags = {"data": FROM_PYTHON + "data", "target": self._target, "label_column": label}
        for name, value in params.items():
            if value is not None:
                flag = _FLAG_NAMES.get(name, name)
                flags[flag] = fitting.checked_value(flag, value, name)
        return fitting.resolve(flags)

    def _inputs(self, X: Any, reset: bool) -> Any:
        """A data frame, a list of texts or of images, or an array that scikit-learn has checked."""
        if isinstance(X, str | os.PathLike):
            raise UserError("X must hold one input for each row. Put a single one in a list.")
        if formats.is_table(X) and not formats.is_frame(X):
            raise UserError(
                "X is an object of `datasets`. Give its .to_pandas(), or use camels_train.fit."
            )
        if callable(self.encoder) and not isinstance(self.encoder, nn.Module):
            return X if hasattr(X, "shape") else list(X)  # a function takes them as they are
        if isinstance(X, Tensor):
            X = as_array(X)
        if formats.is_frame(X):
            if isinstance(self.encoder, nn.Module) and np.asarray(X[:1]).dtype.kind in "iuf":
                return validate_data(self, X, reset=reset)
            if reset:  # later frames are matched by the names of their columns
                validate_data(self, X, skip_check_array=True)
            return X
        first = formats.first_of(X)
        if isinstance(first, str) or formats.are_images(X):
            return list(X)
        if (
            isinstance(X, np.ndarray)
            and X.ndim == 2
            and any(isinstance(c, str) for c in X[:1].flat)
        ):
            return pd.DataFrame(X).rename(columns=str)
        if np.ndim(first) > 1 or getattr(X, "ndim", 2) > 2:  # images, which may be of any size
            return check_array(X, allow_nd=True)
        if callable(self.encoder):  # a module may take any number of columns
            return check_array(X, ensure_all_finite=False)
        return validate_data(self, X, reset=reset)

    def _answer(self, X: Any) -> Outputs:
        check_is_fitted(self)
        x = self._inputs(X, reset=False)
        return self.learner_.answer(self.learner_.read_query(x, self._reading(x)))


def _label_name(x: Any, y: Any) -> str:
    """What a table's label column is called: as ``y`` is, and unlike any column of ``x``."""
    name = y.name if isinstance(getattr(y, "name", None), str) and y.name.strip() else "label"
    taken = {key(str(column)) for column in getattr(x, "columns", ["text"])}
    while key(name) in taken:
        name += " to predict"
    return name


def _column(y: Any) -> Array:
    """Labels in the plain type that holds them all.

    Left to scikit-learn, pandas' own types would become floats, and NaN among words a word.
    """
    if isinstance(y, list | tuple):
        y = np.array(y, object)
    elif isinstance(y, pd.Series | pd.DataFrame | pd.Index | pd.api.extensions.ExtensionArray):
        y = np.asarray(y.astype(object))
    values: Array = column_or_1d(as_array(y), warn=True)
    if values.dtype != object:
        return values.astype(str) if values.dtype.kind == "S" else values
    if (is_missing := pd.isna(values)).any():
        raise UserError(f"y[{is_missing.argmax()}] is missing.")
    return np.array(values.tolist())
