"""What each route does with the run.

One thread predicts, with the newest stored stage. Another makes the changes, with a learner and an
encoder of its own. They share only the folder. So no prediction sees half of a change, or one that
is not stored, and no tokenizer is used by two threads.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from camels_train.config.serving import ServeSettings
from camels_train.config.settings import FROM_PYTHON
from camels_train.data import InMemory
from camels_train.data.targets import Named, Tags
from camels_train.errors import AlreadyLearned, NothingToUndo, RunInUse, UserError
from camels_train.learner import summary
from camels_train.learner.commands import Editor
from camels_train.predictor import Predictor
from camels_train.results import Results
from camels_train.serving.http import bodies, remarks, rows, schemas
from camels_train.serving.http.answers import answers
from camels_train.serving.http.newest import Newest, Snapshot
from camels_train.store.fit_folder import FitFolder

# Takes the body, the newest model for its format, and a list for notes.
_Change = Callable[[bytes, Predictor, list[str]], Results]


class Service:
    def __init__(
        self, path: Path, settings: ServeSettings, has_token: bool, own_encoder: Any = None
    ) -> None:
        self.settings, self._has_token = settings, has_token
        self._folder = FitFolder(path.resolve())
        self._newest = Newest(self._folder, settings.device, own_encoder)
        self._editor = Editor(self._folder, settings.device, own_encoder)
        self._reader = ThreadPoolExecutor(1, "camels-reader")
        self._writer = ThreadPoolExecutor(1, "camels-writer")

    @property
    def can_change(self) -> bool:
        return self._has_token and self._folder.holds_a_run()

    def load(self) -> Snapshot:
        """Before the first request."""
        snapshot = self._newest.get()
        if self.can_change:
            self._editor.prepare()
        return snapshot

    def close(self) -> None:
        """Waits for a change that has begun."""
        self._writer.shutdown(cancel_futures=True)
        self._reader.shutdown(cancel_futures=True)

    def _without_paths(self, text: str) -> str:
        return text.replace(str(self._folder.path), "RUN")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Gives each `UserError` its status."""
        try:
            yield
        except UserError as error:
            cause = self._without_paths(str(error))
            if isinstance(error, AlreadyLearned | NothingToUndo | RunInUse):
                raise HTTPException(409, cause) from None
            # An error that names a file is the folder's fault, as no client can name one.
            raise HTTPException(422 if cause == str(error) else 503, cause) from None

    def _snapshot(self) -> Snapshot:
        try:
            return self._newest.get()
        except UserError as error:
            raise HTTPException(503, self._without_paths(str(error))) from None

    async def snapshot(self) -> Snapshot:
        """It waits behind predictions only if the run has changed."""
        if loaded := self._newest.if_loaded():
            return loaded
        return await asyncio.wrap_future(self._reader.submit(self._snapshot))

    async def about(self) -> schemas.About:
        model, stage, _ = await self.snapshot()
        kind, limits = rows.kind_of(model), ("max_body_bytes", "max_rows", "max_pixels")
        return schemas.About(
            stage=stage,
            takes=kind,
            columns=model.inputs.columns,
            shape=list(model.inputs.shape) if kind == "arrays" else None,
            classes=model.classes if isinstance(model.target, Named) else None,
            tag_threshold=model.target.threshold if isinstance(model.target, Tags) else None,
            image_columns=model.inputs.image_columns,
            can_change=self.can_change,
            limits={name: getattr(self.settings, name) for name in limits},
        )

    async def predict(self, content: bytes) -> schemas.Predictions:
        return await asyncio.wrap_future(self._reader.submit(self._predict, content))

    def _predict(self, content: bytes) -> schemas.Predictions:
        model, stage, _ = self._snapshot()
        with self._explaining(), remarks.collecting() as warned:
            asked = bodies.parse(content, schemas.Predict)
            found = answers(model, rows.unlabelled(asked.inputs, model, self.settings), asked)
        return schemas.Predictions(stage=stage, predictions=found, warnings=warned)

    async def change(self, make: _Change, content: bytes) -> schemas.Changed:
        """``make`` is `learn`, `forget`, `rename` or `undo`."""
        return await asyncio.wrap_future(self._writer.submit(self._change, make, content))

    def _change(self, make: _Change, content: bytes) -> schemas.Changed:
        snapshot = self._newest.if_loaded() or self._reader.submit(self._snapshot).result()
        if not self._folder.holds_a_run():
            raise HTTPException(409, "This is a run of `camels train`, so it can only predict.")
        notes: list[str] = []
        with self._explaining(), remarks.collecting() as warned:
            record = make(content, snapshot.model, notes)
        # Both threads get ready for their next request. If one fails, that request will say why.
        self._reader.submit(self._newest.get)
        with contextlib.suppress(RuntimeError):  # the server is closing
            self._writer.submit(self._editor.prepare)
        return schemas.Changed(
            stage=record["stage"],
            summary=list(summary.sentences(record)),
            notes=[self._without_paths(note).strip() for note in notes],
            warnings=list(map(self._without_paths, warned)),
            record={key: value for key, value in record.items() if key != "digests"},
        )

    def learn(self, content: bytes, model: Predictor, notes: list[str]) -> Results:
        asked = bodies.parse(content, schemas.Learn)
        data = rows.labelled(asked.inputs, asked.labels, model, self.settings, needs_labels=True)
        flags = asked.model_dump(include={"known_rows", "keep_outliers"}, exclude_none=True)
        flags["data"] = FROM_PYTHON + "a request"
        if asked.weights is not None:
            flags["weight_column"] = ""
        return self._editor.learn(InMemory(data, weights=asked.weights), flags, notes.append)

    def forget(self, content: bytes, model: Predictor, notes: list[str]) -> Results:
        asked = bodies.parse(content, schemas.Forget)
        if (asked.inputs is None) == (asked.class_name is None):
            raise UserError("Give either the inputs to erase, or a class to retire.")
        if asked.inputs is None:
            if asked.labels is not None or asked.frozen:
                raise UserError("class takes no other field.")
            return self._editor.retire(str(asked.class_name))
        data = rows.labelled(asked.inputs, asked.labels, model, self.settings, needs_labels=False)
        return self._editor.forget(data, {}, asked.frozen)

    def rename(self, content: bytes, model: Predictor, notes: list[str]) -> Results:
        asked = bodies.parse(content, schemas.Rename)
        return self._editor.rename(str(asked.old), str(asked.new))

    def undo(self, content: bytes, model: Predictor, notes: list[str]) -> Results:
        bodies.parse(content, schemas.Undo)
        return self._editor.undo()
