"""The commands that change a run: open its learner, change that, and commit."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from camels_train import sharing
from camels_train.config import fitting
from camels_train.config.fitting import FitSettings
from camels_train.config.settings import shown
from camels_train.config.unused import Reason, describe_unused, unread
from camels_train.data import InMemory
from camels_train.data.source import ForFit
from camels_train.distributed import current_ranks
from camels_train.errors import NothingToUndo, UserError
from camels_train.learner import changes, forgetting, merging, saving, summary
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
    with sharing.among(ranks := current_ranks()):
        _check_ranks_can(settings)
        ranks.on_leader(lambda: folder.refuse_if_occupied(overwrite))
        for_fit = ForFit(may_be_a_number="target" not in flags)
        learner, data = Learner.start(given, reading, settings, for_fit)
        _check_ranks_agree(learner, data, learner.settings)
        _announce(learner, data, flags, on_note)
        with _locked_by_the_leader(folder):
            ranks.on_leader(lambda: folder.refuse_if_occupied(overwrite))
            record = learner.partial_fit(data)
            _commit(lambda: saving.save_as_new_run(learner, folder))
    return StageResults(record, learner, folder.path)


def merge(
    folder: FitFolder, sources: Sequence[FitFolder], own_encoder: Any, overwrite: bool
) -> StageResults:
    if len(sources) < 2:
        raise UserError("Give two or more runs to merge.")
    folder.refuse_if_occupied(overwrite)
    for source in sources:
        source.require_a_run("merge")
    with locked(folder.path):
        folder.refuse_if_occupied(overwrite)
        learners = [saving.StoredRun(each, "cpu", own_encoder).newest() for each in sources]
        names = [shown(str(each.path)) for each in sources]
        learner, record = merging.merge(list(map(merging.Run, names, learners)))
        saving.save_as_new_run(learner, folder)
    return StageResults(record, learner, folder.path)


class Editor:
    """Changes one run, each time whole or not at all. It keeps the learner for the next change."""

    def __init__(self, folder: FitFolder, device: str = "cpu", own_encoder: Any = None) -> None:
        self._folder, self._device, self._own_encoder = folder, device, own_encoder
        self._stored: saving.StoredRun | None = None
        self._learner: Learner | None = None

    def _opened(self) -> saving.StoredRun:
        """Another process may have changed the run since the last call."""
        if self._stored is None or not self._stored.refresh():
            self._stored = saving.StoredRun(self._folder, self._device, self._own_encoder)
        if self._learner and self._learner.history[-1]["id"] != self._stored.newest_id:
            self._learner = None
        return self._stored

    def prepare(self) -> None:
        """Does now the slow work that the next small change would otherwise begin with."""
        stored = self._opened()
        self._learner = self._learner or stored.newest()
        if self._learner.network.adapter is None:  # which rules out a quick solve
            self._learner.network.head.prepare()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Learner]:
        with _locked_by_the_leader(self._folder):
            stored = self._opened()
            learner = self._learner = self._learner or stored.newest()
            with learner.restored_on_failure():
                yield learner
                _commit(lambda: saving.add_stage(learner, self._folder))

    def learn(
        self, given: InMemory | None, flags: Mapping[str, Any], on_note: OnNote = None
    ) -> StageResults:
        with self._changing() as learner:
            settings, reading = fitting.resolve({**self._folder.read()["settings"], **flags})
            _check_ranks_can(settings)
            data = learner.read(given, reading, settings)
            _check_ranks_agree(learner, data, settings)
            _announce(learner, data, flags, on_note)
            record = learner.partial_fit(data, settings)
        return StageResults(record, learner, self._folder.path)

    def forget(self, data: Any, flags: Mapping[str, Any], frozen: bool = False) -> StageResults:
        """``flags`` say how to read a file."""
        with self._changing() as learner:
            record = forgetting.forget(learner, learner.read_rows(data, flags), frozen)
        return StageResults(record, learner, self._folder.path)

    def retire(self, name: str) -> StageResults:
        with self._changing() as learner:
            record = changes.retire(learner, name)
        return StageResults(record, learner, self._folder.path)

    def rename(self, old: str, new: str) -> StageResults:
        with self._changing() as learner:
            record = changes.rename(learner, old, new)
        return StageResults(record, learner, self._folder.path)

    def undo(self) -> StageResults:
        with locked(self._folder.path):
            stored = self._opened()
            stages, kept = stored.manifest["stages"], stored.manifest["undo"]
            if not kept:
                raise NothingToUndo(f"Nothing can be undone: {summary.why_no_undo(stages)}")
            learner = stored.with_sums(kept[-1])
            record = changes.record_undo(learner, stages)
            saving.add_stage(learner, self._folder)
            self._learner = learner
        return StageResults(record, learner, self._folder.path)


def _check_ranks_can(settings: FitSettings) -> None:
    if settings.adapt and sharing.ranks().size > 1:
        raise UserError("--adapt trains in one process. Start the command without torchrun.")


def _check_ranks_agree(learner: Learner, data: StageData, settings: FitSettings) -> None:
    stages = [record["id"] for record in learner.history]
    found = sharing.ranks().gather((stages, list(data.digests), vars(settings)))
    if any(each != found[0] for each in found):
        raise UserError(sharing.DIFFERENT)


@contextlib.contextmanager
def _locked_by_the_leader(folder: FitFolder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        sharing.ranks().on_leader(lambda: stack.enter_context(locked(folder.path)))
        yield


def _commit(save: Callable[[], None]) -> None:
    """Only once every rank has got this far."""
    sharing.ranks().gather(None)
    sharing.ranks().on_leader(save)


def _announce(learner: Learner, data: StageData, flags: Mapping[str, Any], on_note: OnNote) -> None:
    """Says what was understood of the data, and which flags have no effect."""
    if on_note:
        for note in data.notes():
            on_note(note)
    read = ("target", *data.source.settings_read, *learner.network.encoder.settings_read)
    reasons: list[Reason] = [unread(read, data.reading.data)]
    if not learner.settings.adapt:
        reasons.append((fitting.FOR_ADAPTING, "without --adapt"))
    if not learner.network.encoder.layers and flags.get("layers") == "several":
        reasons.append((["layers"], "for these inputs or this encoder"))
    if "text_column" not in read:
        reasons.append((["text_column", "text_columns"], "for data that is no table"))
    if "text_backbone" not in read:
        reasons.append((["text_backbone"], "unless a table has both text and images"))
    if "label_column" not in read:
        reasons.append((["id_column"], "for data that is no table"))
    if flags.get("weight_column") and data.source.train.weights is None:
        raise UserError("--weight-column is for a table or an .npz. From Python, give weights=.")
    if data.target.kind != "numbers":
        reasons.append((["keep_outliers"], "for classes"))
    else:
        reasons.append((["class_weights"], "for a numeric target"))
    for sentence in describe_unused(flags, reasons):
        warnings.warn(sentence, stacklevel=1)
