"""The newest model of a run whose folder may change at any time."""

import contextlib
from typing import Any, NamedTuple

from camels_train.errors import UserError
from camels_train.learner.inputs.own import OwnFunction
from camels_train.learner.inputs.text import Text
from camels_train.learner.saving import StoredRun
from camels_train.predictor import Predictor
from camels_train.serving.opening import open_run
from camels_train.store.fit_folder import FitFolder

Stamp = list[tuple[int, ...]]


class Snapshot(NamedTuple):
    """One stored stage. Nothing ever changes its model."""

    model: Predictor
    stage: int
    stamp: Stamp


class Newest:
    """Its snapshots share an encoder, so one thread calls `get` and uses their models."""

    def __init__(self, folder: FitFolder, device: str, own_encoder: Any) -> None:
        self._folder, self._device, self._own_encoder = folder, device, own_encoder
        self._stored: StoredRun | None = None
        self._snapshot: Snapshot | None = None

    def _stamp(self) -> Stamp:
        """It differs after any change, since each replaces or adds one of these files."""
        path, stamp = self._folder.path, Stamp()
        manifests = [self._folder.manifest_file]
        if not manifests[0].exists():
            manifests = [path / "results.json", *sorted(path.glob("stage-*/results.json"))]
        for file in manifests:
            with contextlib.suppress(OSError):
                found = file.stat()
                stamp.append((found.st_ino, found.st_size, found.st_ctime_ns))
        return stamp

    def if_loaded(self) -> Snapshot | None:
        """Any thread may call this."""
        snapshot = self._snapshot
        return snapshot if snapshot and snapshot.stamp == self._stamp() else None

    def get(self) -> Snapshot:
        """It fails rather than give an outdated model, which may hold rows that were erased."""
        if snapshot := self.if_loaded():
            return snapshot
        self._snapshot = None
        while self._snapshot is None:
            stamp = self._stamp()
            try:
                self._snapshot = self._load(stamp)
            except UserError:
                if stamp == self._stamp():  # or else a further change has removed the stage's files
                    raise
        return self._snapshot

    def _load(self, stamp: Stamp) -> Snapshot:
        if not self._folder.holds_a_run():
            run = open_run(self._folder.path, self._device, self._own_encoder)
            return Snapshot(run.model(), len(run.ids), stamp)
        if self._stored is None or not self._stored.refresh():
            self._stored = StoredRun(self._folder, self._device, self._own_encoder)
        stage = len(self._stored.manifest["stages"])
        learner = self._stored.stage(stage)
        for encoder in learner.network.encoder.modules():  # joined inputs have several
            _refuse_if_it_opens_files(encoder)
        return Snapshot(learner, stage, stamp)


def _refuse_if_it_opens_files(encoder: object) -> None:
    if isinstance(encoder, OwnFunction):
        raise UserError(
            "The run's encoder is a function, whose inputs the server cannot check. Fit a run on "
            "the function's embeddings, and serve that."
        )
    if isinstance(encoder, Text) and {"image", "audio", "video"} & {*encoder.model.modalities}:
        raise UserError(
            "The run's encoder also takes media, and would open a text that names a file or a "
            "URL. Serve a run whose --backbone takes only text."
        )
