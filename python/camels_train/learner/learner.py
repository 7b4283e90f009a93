"""The model in memory. It reads data, learns it and predicts, and knows no folder."""

import contextlib
import itertools
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from camels_train import isolation, sharing
from camels_train.config.fitting import FitSettings
from camels_train.config.options import Option, changed
from camels_train.config.settings import FROM_PYTHON, DataSettings, shown
from camels_train.data import (
    InMemory,
    InputFormat,
    Prior,
    Query,
    Samples,
    formats,
    load_query,
    load_source,
)
from camels_train.data.labels import Labels, NotAClass
from camels_train.data.source import ForFit, ForLearning, Source
from camels_train.data.tags import AreTags
from camels_train.data.targets import NO_CLASS, Named, Tags, Target, first_target
from camels_train.devices import resolve_device
from camels_train.errors import UserError
from camels_train.learner import history
from camels_train.learner.admission import admit, under_todays_names
from camels_train.learner.coder import Coder
from camels_train.learner.fingerprints import Hasher, Identities
from camels_train.learner.history import Change, Record
from camels_train.learner.inputs import KINDS, Choice, Input
from camels_train.learner.inputs.images import Images
from camels_train.learner.inputs.joined import texts_of
from camels_train.learner.ledger import Ledger
from camels_train.learner.network import Network
from camels_train.learner.seen import Seen
from camels_train.learner.stage import Correcting, Learning, Stage
from camels_train.learner.stage_data import StageData
from camels_train.predictor import ExportEntry, Outputs, Predictor


class Learner(Predictor):
    """`start` makes an empty one for its first data, `read` reads more, and `partial_fit` learns.

    Attributes:
        history: A record for each change.
        steps: How often it has changed. A saved stage may stand for several steps.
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
        started, device = time.perf_counter(), resolve_device(settings.device, sharing.ranks())
        choice = Choice(
            settings.backbone if own_encoder is None else own_encoder,
            reading.image_size,
            text_encoder=settings.text_backbone,
            joins_layers=settings.layers == "several",
        )
        raw = given.data if given else Path(reading.data).expanduser()
        encoder = _first(kind.before_reading(raw, choice) for kind in KINDS.values())

        def image_format() -> InputFormat | None:
            """A reader that finds images needs their encoder at once."""
            nonlocal encoder
            encoder = encoder or Images.create(choice)
            return encoder.image_format()

        if encoder is not None:
            encoder.place(device)
            given = given and encoder.labelled(given)
        for_fit = replace(
            for_fit,
            text_column=settings.text_column,
            text_columns=settings.text_columns,
            has_one_input=settings.adapt,
            images=image_format,
        )
        prior = Prior(for_fit=for_fit, for_learning=_for_learning(settings))
        reading, source = _read_first(given, reading, prior)
        inputs, remarks = source.fit(torch.arange(source.train.count))
        if encoder is None or inputs.is_joined:
            texts = source.train.texts or texts_of(source.train.media, inputs.media)
            choice = choice._replace(texts=texts)
            encoder = _first(kind.after_reading(inputs, choice) for kind in KINDS.values())
            assert encoder is not None
            inputs = encoder.image_format() or inputs
        encoder.place(device)

        empty = first_target(source)
        data = StageData(reading, source, inputs, empty.extended(source.train), remarks, started)
        seen = Seen(Ledger(hasher=sharing.ranks().on_leader(Hasher)))  # with one salt for all
        data = admit(data, seen, empty, [], settings)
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
        prior = Prior(self.inputs, self.classes, for_learning=_for_learning(settings))
        source = load_source(reading, prior, given and self.readable(given))
        source = under_todays_names(source, [*self.classes, *self.seen.retired], self.history)
        inputs, remarks = source.fit(torch.arange(source.train.count))
        target = self.target.extended(source.train)
        data = StageData(reading, source, inputs, target, remarks, started)
        return admit(data, self.seen, self.target, self.history, settings)

    def read_rows(self, data: Any, settings: Mapping[str, Any]) -> Query:
        """Rows to forget, in any form that it learns from or predicts for."""
        is_pair = (
            isinstance(data, tuple)
            and len(data) == 2
            and not isinstance(data[1], str | int | float)
        )
        if (is_pair and not formats.are_images(data)) or isinstance(data, Dataset):
            reading = changed(
                self.settings_for(settings), data=FROM_PYTHON + "data", time_column=""
            )
            prior = Prior(self.inputs, self.classes, is_resumed=True)
            part = load_source(reading, prior, self.readable(InMemory(data))).train
            samples = part.samples(self.inputs, torch.arange(part.count))
            y = part.y.of_each_sample() if isinstance(part.y, Labels) else part.y
            return Query(samples, [], y, texts=part.texts, contents=part.contents, media=part.media)
        if isinstance(data, str | os.PathLike) and (path := Path(data).expanduser()).is_file():
            reading = self.settings_for(settings)
            if self.inputs.text_column and self._begins_with_a_learned_text(path, reading):
                reading = changed(reading, no_header=True)
            return load_query(path, reading, self.inputs, self.classes, "train")
        query = self.read_query(data, settings, "train")
        return replace(query, texts=self.network.encoder.stand_ins(data) or query.texts)

    def _begins_with_a_learned_text(self, path: Path, reading: DataSettings) -> bool:
        """That would be taken for a header, and stay. A single word may be a header too."""
        try:
            with warnings.catch_warnings(action="ignore"):
                bare = load_query(path, changed(reading, no_header=True), self.inputs, self.classes)
        except UserError:
            return False
        if not bare.texts or len(bare.texts[0].split()) < 2:
            return False
        return self.seen.ledger.has_any(Identities(None, bare.texts[:1]))

    @isolation.isolated()
    def partial_fit(self, data: StageData, settings: FitSettings | None = None) -> Record:
        """``settings`` hold for this stage alone. See also `restored_on_failure`."""
        encoder, part, test_part = self.network.encoder, data.source.train, data.source.test
        encoder.check_stage(data.source)
        new = fixes = None
        test = (
            encoder.hold(data.samples_of(test_part), test_part.for_encoder) if test_part else None
        )
        if data.new:
            _, _, weights, held_out, fading = data.new
            held = encoder.hold(data.samples, part.for_encoder)
            new = Learning(held, torch.from_numpy(weights), held_out, fading)
        if found := data.corrections:
            held = encoder.hold(data.samples_of(found.part), found.part.for_encoder)
            entries = self.seen.ledger.entries.subset(found.learned)
            fixes = Correcting(held, self.target.of_stored(found.old), entries)
        stage = Stage(
            self.network,
            before=self.target,
            target=data.target,
            settings=settings or self.settings,
            image_cache=data.reading.image_cache,
            number=self.steps + 1,
        )
        self.network.coder.read_as(data.inputs)
        scores, held_out = stage.run(new, fixes, test)
        record = {
            "data": shown(data.reading.data),
            "rows": part.count if new else 0,
            "known_rows": data.known_rows,
            "corrected_rows": len(fixes.old) if fixes else 0,
            "measure": data.target.measure.name,
            "new_classes": data.target.names_after(self.target),
            "digests": list(data.digests),
            "usual": history.latest_score(self.history),
            **scores,
        }
        if new:
            self._take_format(data.inputs)
        self.network.coder.read_as(self.inputs)
        if not new and not fixes:
            return self.unchanged("learn", **record, seconds=time.perf_counter() - data.started)
        self.target, self.seen = data.target, self.seen.after(data, stage.number, held_out)
        if fixes:
            self.drop_empty_classes()
        return self.record("learn", **record, seconds=time.perf_counter() - data.started)

    def _take_format(self, inputs: InputFormat) -> None:
        columns = len(self.inputs.columns or ())
        if len(inputs.columns or ()) > columns and len(self.seen.ledger):
            self.seen = replace(self.seen, ledger=self.seen.ledger.before_new_columns(columns))
        self.inputs = inputs

    def map_classes(self, places: Sequence[int], names: list[str]) -> None:
        """``places`` has each class's place among the new ``names``, or `NO_CLASS`."""
        assert isinstance(self.target, Named)
        self.network.map_classes(places)
        self.network.solve()
        self.target, places = type(self.target)(names).taking(self.target, places)
        self.seen = replace(self.seen, ledger=self.seen.ledger.with_classes_at(places))

    def drop_empty_classes(self) -> bool:
        """A fit on the rows that are left would not have them. Says whether there were any."""
        has_rows = np.array(self.network.head.class_sizes) > 0
        if isinstance(self.target, Tags):  # a set of tags would tell of a row that is gone
            self.target, places = self.target.with_only(self.seen.ledger.classes)
            self.seen = replace(self.seen, ledger=self.seen.ledger.with_classes_at(places))
        if not isinstance(self.target, Named) or has_rows.all():
            return False
        if not has_rows.any():
            raise UserError("No row would have a tag left, so nothing was changed.")
        places = np.where(has_rows, has_rows.cumsum() - 1, NO_CLASS).tolist()
        self.map_classes(places, list(itertools.compress(self.classes, has_rows)))
        return True

    def record(self, change: Change, **entries: Any) -> Record:
        """Ends a step."""
        self.steps += 1
        self.target = self.network.tuned(self.target)
        record = history.new_record(change, self.history, self.steps, **entries)
        self.history = history.followed_by(self.history, record)
        return record

    def unchanged(self, change: Change, **entries: Any) -> Record:
        """A record for a call that had nothing to do. The newest stage stays the newest."""
        newest = {key: self.history[-1][key] for key in ("stage", "id")}
        return history.new_record(change, self.history, self.steps, **entries) | newest

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that brings back today's state, once."""
        own, bring_back_network = dict(vars(self)), self.network.checkpoint()

        def bring_back() -> None:
            self.__dict__ = own
            bring_back_network()

        return bring_back

    @contextlib.contextmanager
    def restored_on_failure(self) -> Iterator[Callable[[], None]]:
        """Otherwise Ctrl-C could leave half a change. Gives the `checkpoint`."""
        bring_back = self.checkpoint()
        try:
            yield bring_back
        except BaseException:
            bring_back()
            raise

    def readable(self, given: InMemory) -> InMemory:
        return self.network.encoder.labelled(given)

    def read_query(self, data: Any, settings: Mapping[str, Any], split: str = "test") -> Query:
        return super().read_query(self.network.encoder.readable(data), settings, split)

    def prepare(self, samples: Samples, cells: Sequence[Any] | None) -> Samples:
        self.network.encoder.check_query(cells)
        held = self.network.encoder.hold(samples, cells)
        return self.network.through_trunk(held, self.reading.image_cache)

    @property
    def preparation(self) -> object:
        return self.inputs, list(self.network.trained)  # which say where the trunk ends

    def outputs(self, prepared: Samples) -> Outputs:
        z = self.network.embed(prepared)
        values, known = self.network.answers(z, step="scoring")
        return Outputs(values, self.network.embeddings(z), known)

    def forward(self, x: Tensor) -> Outputs:
        z = self.network.embed_batch(x)
        values, known = self.network.answer(z)
        return Outputs(values, self.network.coder.embedding(z.newest), known)

    def known_threshold(self, rate: float | str) -> float:
        try:
            share = Option(kind=float, above=0, below=1).checked("--reject", rate)
        except UserError as error:
            raise UserError(
                f"{error} It is the share of familiar inputs that may go unanswered: 0.05 for 5%."
            ) from None
        if (threshold := self.network.head.known_threshold(share)) is None:
            if self.history[-1]["time"] is None:
                raise UserError(
                    "An earlier release stored this stage, with no threshold for --reject. The "
                    "run's newest stage gets one once it has learned about 200 further rows."
                )
            raise UserError(
                "--reject needs 20 held-out rows to set its threshold by, and this model has had "
                "fewer. Teach it about 200 further rows."
            )
        return threshold

    def export_entry(self) -> ExportEntry | None:
        return self.network.encoder.export_entry(self.inputs)


def _for_learning(settings: FitSettings) -> ForLearning:
    return ForLearning(settings.id_column, settings.weight_column)


def _first(candidates: Iterator[Input | None]) -> Input | None:
    return next((each for each in candidates if each is not None), None)


def _read_first(
    given: InMemory | None, reading: DataSettings, prior: Prior
) -> tuple[DataSettings, Source]:
    try:
        return reading, load_source(reading, prior, given)
    except AreTags:
        if prior.are_classes:
            raise
        reading = changed(reading, target="tags")
        return reading, load_source(reading, prior, given)
    except NotAClass:
        if prior.are_classes:
            raise
    reading = changed(reading, target="regression")
    source = load_source(reading, prior, given)
    source.notes.append("Some labels have fractions, so a number is learned, and not classes.")
    return reading, source


def _completed(settings: FitSettings, encoder: Input, coder: Coder, data: StageData) -> FitSettings:
    """With what was left to the data filled in."""
    if settings.adapt and data.target.kind != "classes":
        raise UserError(f"--adapt learns classes, and not {data.target.kind}. Leave it out.")
    if settings.backbone and not encoder.name:
        raise UserError(
            f"--backbone is for images and text, and {shown(data.reading.data)} holds "
            f"{encoder.kind}. If one of its columns is the text, name that in --text-column."
            + "".join(f" {note}." for note in data.source.left_out)
        )
    if len(parts := coder.part_names()) > settings.random_features:
        raise UserError(f"--random-features must be at least {len(parts)}, one for each input.")
    class_weights = settings.class_weights
    # Rows that only look like embeddings may yet become columns, so theirs stays open.
    if class_weights == "auto" and coder.takes_directions == encoder.are_embeddings:
        class_weights = "equal" if encoder.are_embeddings else "by-size"
    return changed(settings, **encoder.names(), class_weights=class_weights)


@torch.no_grad()
def _width(encoder: Input, coder: Coder, data: StageData) -> int:
    first, cells = data.samples.take(torch.arange(1)), data.source.train.for_encoder
    held = encoder.hold(first, cells and cells[:1])
    return int(coder.for_head(encoder(held.x.to(encoder.device)).cpu()).shape[1])
