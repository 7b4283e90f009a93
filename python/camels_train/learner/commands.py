"""`fit` and `learn`: open a learner, call `partial_fit`, and commit."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from camels_train.config import fitting
from camels_train.config.unused import Reason, describe_unused, unread
from camels_train.data import InMemory
from camels_train.data.source import ForFit
from camels_train.learner import saving, summary
from camels_train.learner.learner import Learner
from camels_train.learner.stage_data import StageData
from camels_train.results import Results
from camels_train.store.fit_folder import FitFolder
from camels_train.store.lock import locked

OnNote = Callable[[str], None] | None


class StageResults(Results):
    """A stage's entry in fit.json, with the ``model`` and the run's ``folder``."""

    def __repr__(self) -> str:
        return f"<{' '.join(summary.sentences(self))}>"


def fit(
    folder: FitFolder,
    given: InMemory | None,
    flags: Mapping[str, Any],
    overwrite: bool,
    on_note: OnNote,
) -> StageResults:
    settings, reading = fitting.resolve(flags)
    folder.refuse_if_occupied(overwrite)
    for_fit = ForFit(settings.text_column, may_be_a_number="target" not in flags)
    learner, data = Learner.start(given, reading, settings, for_fit)
    _announce(learner, data, flags, on_note)
    with locked(folder.path):
        folder.refuse_if_occupied(overwrite)
        record = learner.partial_fit(data)
        saving.save_as_new_run(learner, folder)
    return StageResults(record, learner, folder.path)


def learn(
    folder: FitFolder,
    given: InMemory | None,
    flags: Mapping[str, Any],
    own_encoder: Any,
    on_note: OnNote,
) -> StageResults:
    with locked(folder.path):
        settings, reading = fitting.resolve({**folder.read()["settings"], **flags})
        learner = saving.StoredRun(folder, settings.device, own_encoder).newest()
        data = learner.read(given, reading, settings)
        _announce(learner, data, flags, on_note)
        record = learner.partial_fit(data, settings)
        saving.add_stage(learner, folder)
    return StageResults(record, learner, folder.path)


def _announce(learner: Learner, data: StageData, flags: Mapping[str, Any], on_note: OnNote) -> None:
    """Says what was understood of the data, and which flags have no effect."""
    if on_note:
        for note in data.notes():
            on_note(note)
    read = ("target", *data.source.settings_read, *learner.network.encoder.settings_read)
    reasons: list[Reason] = [unread(read, data.reading.data)]
    if not learner.settings.adapt:
        reasons.append((fitting.FOR_ADAPTING, "without --adapt"))
    if "text_column" not in read:
        reasons.append((["text_column"], "for data that is no table"))
    if "label_column" not in read:
        reasons.append((["id_column"], "for data that is no table"))
    if data.target.kind == "classes":
        reasons.append((["keep_outliers"], "for classes"))
    else:
        reasons.append((["class_weights"], "for a numeric target"))
    for sentence in describe_unused(flags, reasons):
        warnings.warn(sentence, stacklevel=1)
