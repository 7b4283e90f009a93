"""The model in memory. It reads data, learns it and predicts, and knows no folder."""

import hashlib
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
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
from camels_train.data.messages import counted
from camels_train.data.source import ForFit, Part, Source
from camels_train.data.targets import Target, first_target
from camels_train.devices import resolve_device
from camels_train.distributed import current_ranks
from camels_train.errors import UserError
from camels_train.learner.inputs import KINDS, Choice, Input
from camels_train.learner.network import Network
from camels_train.learner.stage import Stage
from camels_train.predictor import ExportEntry, Outputs, Predictor

Record = dict[str, Any]  # what a stage learned, and its scores

_ROWS_IN_DIGEST = 256


@dataclass(frozen=True)
class StageData:
    """Data that has been read for a learner, with the format and target that learning it leaves."""

    reading: DataSettings
    source: Source
    inputs: InputFormat
    target: Target
    remarks: list[str]
    started: float

    def __post_init__(self) -> None:
        if current_ranks().size > 1:
            raise UserError("`camels fit` learns in one process. Start it without torchrun.")

    def notes(self) -> Iterator[str]:
        """What was understood of it."""
        part = self.source.train
        yield f"{part.name}: {counted(part.count, 'sample')}"
        for line in (*self.source.notes, *self.remarks, *self.target.describe(part)):
            yield f"  {line}"

    def samples_of(self, part: Part) -> Samples:
        """A test label that the target lacks is numbered after its classes."""
        return part.samples(self.inputs, self.target.extended(part).encode(part))

    @cached_property
    def samples(self) -> Samples:
        return self.samples_of(self.source.train)

    @cached_property
    def digest(self) -> str:
        """To know the same data again. Of inputs that are read on demand, it takes only some."""
        rows = torch.arange(0, len(self.samples), len(self.samples) // _ROWS_IN_DIGEST + 1)
        digest = hashlib.sha256(repr(self.source.train.texts).encode())
        for values in (self.samples.y, self.samples[rows] if self.samples.read else self.samples.x):
            digest.update(values.contiguous().numpy().data)
        return digest.hexdigest()


class Learner(Predictor):
    """`start` makes an empty one for its first data, `read` reads more, and `partial_fit` learns.

    Attributes:
        history: A record for each stage.
        steps: How often it has learned. A saved stage may stand for several steps.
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
        reading, source = _read_first(given, reading, Prior(for_fit=for_fit))
        inputs, remarks = source.fit(torch.arange(source.train.count))
        if encoder is None:
            choice = choice._replace(texts=source.train.texts or ())
            encoder = _first(kind.after_reading(inputs, choice) for kind in KINDS.values())
            assert encoder is not None
            encoder.place(device)
            inputs = encoder.image_format() or inputs

        empty = first_target(source)
        remarks = [*remarks, encoder.describe()]
        data = StageData(reading, source, inputs, empty.extended(source.train), remarks, started)
        settings = _completed(settings, encoder, data)
        trained = encoder.last_stage() if settings.adapt else []
        network = Network(encoder, _width(encoder, data), empty, settings, trained)
        return cls(network, empty, inputs, reading, settings), data

    @isolation.isolated()
    def read(self, given: InMemory | None, reading: DataSettings) -> StageData:
        started, prior = time.perf_counter(), Prior(self.inputs, self.classes)
        source = load_source(reading, prior, given and self.readable(given))
        inputs, remarks = source.fit(torch.arange(source.train.count))
        target = self.target.extended(source.train)
        return StageData(reading, source, inputs, target, remarks, started)

    @isolation.isolated()
    def partial_fit(self, data: StageData, settings: FitSettings | None = None) -> Record:
        """``settings`` hold for this stage alone. Bad data changes nothing."""
        encoder, test_part = self.network.encoder, data.source.test
        encoder.check_stage(data.source)
        samples = encoder.hold(data.samples, data.source.train.texts)
        test = encoder.hold(data.samples_of(test_part), test_part.texts) if test_part else None
        record = {
            "stage": len(self.history) + 1,
            "id": uuid.uuid4().hex,
            "data": shown(data.reading.data),
            "rows": len(samples),
            "measure": data.target.measure.name,
            "new_classes": data.target.names_after(self.target),
            "digests": [data.digest],
        }
        stage = Stage(
            self.network,
            before=self.target,
            target=data.target,
            settings=settings or self.settings,
            image_cache=data.reading.image_cache,
            number=self.steps + 1,
        )
        record |= stage.run(samples, test)
        record["seconds"] = time.perf_counter() - data.started
        self.inputs, self.target, self.steps = data.inputs, data.target, stage.number
        self.history.append(record)
        return record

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
        return Outputs(self.network.outputs(z, step="scoring"), z.newest)

    def forward(self, x: Tensor) -> Outputs:
        z = self.network.embed_batch(x)
        return Outputs(self.network.mixed(z), z.newest)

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


def _completed(settings: FitSettings, encoder: Input, data: StageData) -> FitSettings:
    """With what was left to the data filled in."""
    if settings.adapt and data.target.kind != "classes":
        raise UserError("--adapt learns classes, and this target is a number. Leave it out.")
    if settings.backbone and not encoder.name:
        raise UserError(
            f"--backbone is for images and text, and {shown(data.reading.data)} holds "
            f"{encoder.kind}. If one of its columns is the text, name that in --text-column."
        )
    class_weights = settings.class_weights
    if class_weights == "auto":
        class_weights = "equal" if encoder.are_embeddings else "by-size"
    return changed(settings, backbone=encoder.name, class_weights=class_weights)


@torch.no_grad()
def _width(encoder: Input, data: StageData) -> int:
    first, texts = data.samples.take(torch.arange(1)), data.source.train.texts
    held = encoder.hold(first, texts and texts[:1])
    return int(encoder(held.x.to(encoder.device)).shape[1])
