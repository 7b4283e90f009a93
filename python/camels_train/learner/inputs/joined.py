"""A table with several inputs, of which some are texts or images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_train.config.settings import DataSettings
from camels_train.data import InputFormat, Samples, scratch
from camels_train.data.source import Part, Source
from camels_train.learner.coder import Coder
from camels_train.learner.columns import JoinedCoder
from camels_train.learner.inputs.base import Choice, Input, in_batches
from camels_train.learner.inputs.images import Images
from camels_train.learner.inputs.text import Text
from camels_train.predictor import ExportEntry

_ROWS_AT_ONCE = 512


def _for_text(inputs: InputFormat, choice: Choice) -> Choice:
    has_images = "image" in inputs.media.values()
    return choice._replace(encoder=choice.text_encoder) if has_images else choice


def _held(encoder: Input, cells: list[Any]) -> Samples:
    """One column, as its encoder takes it."""
    if (form := encoder.image_format()) is not None:
        from camels_train.data import decoding

        return decoding.held(cells, form)
    rows = torch.arange(len(cells))
    return encoder.hold(Samples(rows, rows), cells)


@torch.no_grad()
def _embedded(encoder: Input, cells: list[Any]) -> Tensor:
    held = _held(encoder, cells)
    z = in_batches(lambda x: encoder(x.to(encoder.device)), held, encoder.batches(held))
    return F.normalize(z).double()


class Joined(Input):
    """All columns of one kind share an encoder. Rows are held as `JoinedCoder` takes them."""

    kind = "joined"
    are_embeddings = False

    def __init__(self, media: Mapping[str, str], encoders: Mapping[str, Input]) -> None:
        """``media`` is that of the format, and ``encoders`` has one for each kind in it."""
        super().__init__()
        self._media, self._encoders = dict(media), dict(encoders)
        self._as_modules = nn.ModuleList(encoders.values())
        self.name = (encoders.get("image") or encoders["text"]).name
        self.settings_read = tuple(n for each in encoders.values() for n in each.settings_read)
        self.settings_read += ("text_backbone",) if len(encoders) > 1 else ()

    @classmethod
    def after_reading(cls, inputs: InputFormat, choice: Choice) -> Self | None:
        if not inputs.is_joined:
            return None
        choice = choice._replace(joins_layers=False)  # the head has several parts already
        encoders: dict[str, Input] = {}
        if "image" in inputs.media.values():
            encoders["image"] = Images.create(choice)
        if "text" in inputs.media.values():
            own = _for_text(inputs, choice)
            encoders["text"] = Text.before_reading(None, own) or Text.create(own)
        return cls(inputs.media, encoders)

    @classmethod
    def load(
        cls, folder: Path, state: Mapping[str, Any], inputs: InputFormat, choice: Choice
    ) -> Self:
        encoders: dict[str, Input] = {}
        if "image" in state:
            encoders["image"] = Images.load(folder / "image", state["image"], inputs, choice)
        if "text" in state:
            own = _for_text(inputs, choice)
            encoders["text"] = Text.load(folder / "text", state["text"], inputs, own)
        return cls(inputs.media, encoders)

    def save(self, folder: Path) -> None:
        folder.mkdir()
        for kind, encoder in self._encoders.items():
            encoder.save(folder / kind)

    def state(self) -> dict[str, Any]:
        return {kind: encoder.state() for kind, encoder in self._encoders.items()}

    def names(self) -> dict[str, str]:
        has_both = len(self._encoders) > 1
        return super().names() | (
            {"text_backbone": self._encoders["text"].name} if has_both else {}
        )

    def describe(self) -> str:
        return ". ".join(encoder.describe() for encoder in self._encoders.values())

    def place(self, device: torch.device) -> None:
        """Its own device stays the CPU, since its rows are embedded already."""
        for encoder in self._encoders.values():
            encoder.place(device)

    def coder(self, inputs: InputFormat, reading: DataSettings) -> Coder:
        missing = {"text": "", "image": None}
        widths = {k: _embedded(each, [missing[k]]).shape[1] for k, each in self._encoders.items()}
        of_columns = {name: widths[kind] for name, kind in self._media.items()}
        return JoinedCoder(inputs, of_columns, reading.min_category_rows)

    def difference_from(self, other: Input) -> str | None:
        assert isinstance(other, Joined)
        if self._encoders.keys() != other._encoders.keys():
            return "their columns of text and images differ"
        found = (each.difference_from(other._encoders[k]) for k, each in self._encoders.items())
        return next(filter(None, found), None)

    def _as_one_text(self, part: Part) -> Part:
        return replace(part, texts=texts_of(part.media, self._media))

    def check_stage(self, source: Source) -> None:
        if text := self._encoders.get("text"):
            test = source.test and self._as_one_text(source.test)
            text.check_stage(replace(source, train=self._as_one_text(source.train), test=test))

    def check_query(self, cells: Sequence[Any] | None) -> None:
        if text := self._encoders.get("text"):
            text.check_query(texts_of(cells, self._media))

    def hold(self, samples: Samples, cells: Sequence[Any] | None) -> Samples:
        """The rows are embedded as they are read."""
        assert cells is not None
        encoders = [self._encoders[kind] for kind in self._media.values()]

        def read(rows: Tensor) -> Tensor:
            columns = zip(*scratch.chosen(cells, rows.numpy()), strict=True)
            parts = [_embedded(e, list(own)) for e, own in zip(encoders, columns, strict=True)]
            return torch.cat([*parts, samples[rows][:, len(parts) :]], dim=1)

        return Samples.of(read, samples.y, is_lazy=True)

    @property
    def batch_size(self) -> int:
        return _ROWS_AT_ONCE

    def forward(self, x: Tensor) -> Tensor:
        return x

    def export_entry(self, inputs: InputFormat) -> ExportEntry:
        """Each column's inputs end in its number, as in input_ids_0."""
        entries: dict[str, ExportEntry] = {}
        for kind, encoder in self._encoders.items():
            entry = encoder.export_entry(encoder.image_format() or inputs)
            assert entry is not None
            entries[kind] = entry
        examples: dict[str, Tensor] = {}
        parts = []
        for number, (name, kind) in enumerate(self._media.items()):
            examples |= {
                f"{key}_{number}": x[:2].clone() for key, x in entries[kind].examples.items()
            }
            parts.append({"name": name} | entries[kind].preprocessing)
        if columns := inputs.plain.columns:
            examples["columns"] = torch.zeros(2, len(columns), dtype=torch.float64)

        def convert(*given: Tensor) -> Tensor:
            left, embeddings = list(given), []
            for kind in self._media.values():
                held = entries[kind].convert(*(left.pop(0) for _ in entries[kind].examples))
                embeddings.append(F.normalize(self._encoders[kind](held)).double())
            return torch.cat([*embeddings, *left], dim=1)

        about = {"kind": "joined", "parts": parts, "columns": inputs.plain.described_columns()}
        return ExportEntry(examples, convert, about)


def texts_of(rows: Sequence[Any] | None, media: Mapping[str, str]) -> Sequence[str]:
    """Each row's texts as one. ``rows`` is `Part.media`."""
    places = [place for place, kind in enumerate(media.values()) if kind == "text"]
    own = rows or ()
    return scratch.Computed(len(own), lambda row: " ".join(own[row][place] for place in places))
