"""The model in memory. It reads data, learns it and predicts, and knows no folder."""

import contextlib
import copy
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from camels_train import isolation
from camels_train.config.fitting import FitSettings
from camels_train.config.options import changed
from camels_train.config.settings import DataSettings, shown
from camels_train.data import InMemory, InputFormat, Prior, Query, Samples, load_source
from camels_train.data.labels import NotAClass
from camels_train.data.source import ForFit, ForLearning, Source
from camels_train.data.targets import Target, first_target
from camels_train.devices import resolve_device
from camels_train.errors import UserError
from camels_train.learner.coder import Coder
from camels_train.learner.inputs import KINDS, Choice, Input
from camels_train.learner.network import Network
from camels_train.learner.stage import Stage
from camels_train.learner.stage_data import Seen, StageData
from camels_train.predictor import ExportEntry, Outputs, Predictor

Record = dict[str, Any]  # what a stage learned, and its scores


class Learner(Predictor):
    """`start` makes an empty one for its first data, `read` reads more, and `partial_fit` learns.

    Attributes:
        history: A record for each stage.
        steps: How often it has learned. A saved stage may stand for several steps.
        seen: What it remembers of its rows, beside the sums.
        label_type: NumPy's letter for the kind of labels that an estimator was given, if any.
    """

    network: Network

    def __init__(
        self,
        network: Network,
        target: Target,
        inputs: InputFormat,
        reading: DataSettings,
        settings: FitSettings,
    ) -> None:
        super().__init__(network, target, inputs, reading)
        self.settings = settings
        self.history: list[Record] = []
        self.steps = 0
        self.seen = Seen()
        self.label_type: str | None = None

    @classmethod
    @isolation.isolated()
    def start(
        cls,
        given: InMemory | None,
        reading: DataSettings,
        settings: FitSettings,
        for_fit: ForFit,
        own_encoder: Any = None,
    ) -> tuple[Self, StageData]:
        """The data is ``given``, or else the path in ``reading``."""
        started, device = time.perf_counter(), resolve_device(settings.device)
        choice = Choice(
            settings.backbone if own_encoder is None else own_encoder, reading.image_size
        )
        raw = given.data if given else Path(reading.data).expanduser()
        encoder = _first(kind.before_reading(raw, choice) for kind in KINDS.values())
        if encoder is not None:
            encoder.place(device)
            given = given and encoder.labelled(given)
            for_fit = replace(for_fit, images=encoder.image_format())
        prior = Prior(for_fit=for_fit, for_learning=ForLearning(settings.id_column))
        reading, source = _read_first(given, reading, prior)
        inputs, remarks = source.fit(torch.arange(source.train.count))
        if encoder is None:
            choice = choice._replace(texts=source.train.texts or ())
            encoder = _first(kind.after_reading(inputs, choice) for kind in KINDS.values())
            assert encoder is not None
            encoder.place(device)
            inputs = encoder.image_format() or inputs

        empty = first_target(source)
        data = StageData(reading, source, inputs, empty.extended(source.train), remarks, started)
        data = Seen().admit(data, [], settings)
        coder = encoder.coder(data.inputs, reading)
        coder.begin(data.samples)
        data.remarks.append(coder.describe() or encoder.describe())
        settings = _completed(settings, encoder, coder, data)
        trained = encoder.last_stage() if settings.adapt else []
        network = Network(encoder, coder, _width(encoder, coder, data), empty, settings, trained)
        return cls(network, empty, data.inputs, reading, settings), data

    @isolation.isolated()
    def read(
        self, given: InMemory | None, reading: DataSettings, settings: FitSettings
    ) -> StageData:
        """Raises `AlreadyLearned` if it is the very data of an earlier stage."""
        started = time.perf_counter()
        prior = Prior(self.inputs, self.classes, for_learning=ForLearning(settings.id_column))
        source = load_source(reading, prior, given and self.readable(given))
        inputs, remarks = source.fit(torch.arange(source.train.count))
        target = self.target.extended(source.train)
        data = StageData(reading, source, inputs, target, remarks, started)
        return self.seen.admit(data, self.history, settings)

    @isolation.isolated()
    def partial_fit(self, data: StageData, settings: FitSettings | None = None) -> Record:
        """``settings`` hold for this stage alone. See also `restored_on_failure`."""
        encoder, test_part = self.network.encoder, data.source.test
        encoder.check_stage(data.source)
        test = encoder.hold(data.samples_of(test_part), test_part.texts) if test_part else None
        record = {
            "stage": len(self.history) + 1,
            "id": uuid.uuid4().hex,
            "data": shown(data.reading.data),
            "rows": data.source.train.count,
            "known_rows": data.known_rows,
            "measure": data.target.measure.name,
            "new_classes": data.target.names_after(self.target),
            "digests": list(data.digests),
        }
        stage = Stage(
            self.network,
            before=self.target,
            target=data.target,
            settings=settings or self.settings,
            image_cache=data.reading.image_cache,
            number=self.steps + 1,
            held_out=data.held_out(self.settings.seed),
        )
        self.network.coder.read_as(data.inputs)
        if data.seen is None:  # no row is new, so the newest stage stays the newest
            record |= {key: self.history[-1][key] for key in ("stage", "id")} | {"rows": 0}
            record |= stage.run(None, test)
            self.network.coder.read_as(self.inputs)
        else:
            record |= stage.run(encoder.hold(data.samples, data.source.train.texts), test)
            self.inputs, self.target, self.seen = data.inputs, data.target, data.seen
            self.steps = stage.number
            self.history.append(record)
        record["seconds"] = time.perf_counter() - data.started
        return record

    @contextlib.contextmanager
    def restored_on_failure(self) -> Iterator[None]:
        """Otherwise Ctrl-C could leave rows in the sums whose classes were never recorded."""
        own = vars(self) | {"history": list(self.history)}
        before = copy.deepcopy(self.network.stored())
        try:
            yield
        except BaseException:
            vars(self).update(own)
            self.network.restore(*before)
            self.network.coder.read_as(self.inputs)
            raise

    def readable(self, given: InMemory) -> InMemory:
        return self.network.encoder.labelled(given)

    def read_query(self, data: Any, settings: Mapping[str, Any]) -> Query:
        return super().read_query(self.network.encoder.readable(data), settings)

    def prepare(self, samples: Samples, texts: list[str] | None) -> Samples:
        self.network.encoder.check_query(texts)
        held = self.network.encoder.hold(samples, texts)
        return self.network.through_trunk(held, self.reading.image_cache)

    def outputs(self, prepared: Samples) -> Outputs:
        z = self.network.embed(prepared)
        return Outputs(self.network.outputs(z, step="scoring"), self.network.embeddings(z))

    def forward(self, x: Tensor) -> Outputs:
        z = self.network.embed_batch(x)
        return Outputs(self.network.mixed(z), self.network.coder.embedding(z.newest))

    def export_entry(self) -> ExportEntry | None:
        return self.network.encoder.export_entry(self.inputs)


def _first(candidates: Iterator[Input | None]) -> Input | None:
    return next((each for each in candidates if each is not None), None)


def _read_first(
    given: InMemory | None, reading: DataSettings, prior: Prior
) -> tuple[DataSettings, Source]:
    try:
        return reading, load_source(reading, prior, given)
    except NotAClass:
        if not (prior.for_fit and prior.for_fit.may_be_a_number):
            raise
    reading = changed(reading, target="regression")
    source = load_source(reading, prior, given)
    source.notes.append("Some labels have fractions, so a number is learned, and not classes.")
    return reading, source


def _completed(settings: FitSettings, encoder: Input, coder: Coder, data: StageData) -> FitSettings:
    """With what was left to the data filled in."""
    if settings.adapt and data.target.kind != "classes":
        raise UserError("--adapt learns classes, and this target is a number. Leave it out.")
    if settings.backbone and not encoder.name:
        raise UserError(
            f"--backbone is for images and text, and {shown(data.reading.data)} holds "
            f"{encoder.kind}. If one of its columns is the text, name that in --text-column."
        )
    class_weights = settings.class_weights
    # Rows that only look like embeddings may yet become columns, so theirs stays open.
    if class_weights == "auto" and coder.takes_directions == encoder.are_embeddings:
        class_weights = "equal" if encoder.are_embeddings else "by-size"
    return changed(settings, backbone=encoder.name, class_weights=class_weights)


@torch.no_grad()
def _width(encoder: Input, coder: Coder, data: StageData) -> int:
    first, texts = data.samples.take(torch.arange(1)), data.source.train.texts
    held = encoder.hold(first, texts and texts[:1])
    return int(coder.for_head(encoder(held.x.to(encoder.device)).cpu()).shape[1])
