"""Texts, through sentence-transformers. It gives any other model of transformers mean pooling."""

import copy
import json
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from camels_train import sharing
from camels_train.config.fitting import DEFAULT_BACKBONES, MULTILINGUAL_BACKBONE
from camels_train.data import InputFormat, Samples, scratch
from camels_train.data.labels import Labels
from camels_train.data.source import Source
from camels_train.errors import UserError
from camels_train.learner.inputs import layers
from camels_train.learner.inputs.base import ROWS_AT_ONCE, Choice, Input, Pretrained, are_alike
from camels_train.learner.inputs.loading import loading, quiet_if_local
from camels_train.learner.inputs.unknown_tokens import Unread, find_unread
from camels_train.messages import counted, listed
from camels_train.predictor import ExportEntry

PADDING = -1
HANDED_IN = "SentenceTransformer"  # the name of a model that came as an object
_READS_ANY_TEXT = "FacebookAI/roberta-base"  # since its tokens are made of bytes
_TEXTS_AT_ONCE, _TOKENS_AT_ONCE = 256, 2**11
_MOST_HELD = 2**14  # texts. More are tokenised as they are needed.
_DEPTHS, _EARLIER_WEIGHT = (0, 1 / 2), 0.5  # of the layers that the head gets too
_PROBES = ["Where is my Card?", "a", "It costs 12 €, which is a little more than it cost before."]

# How a text reaches the model.
#   tokens: as the ids of the library's own `preprocess`. Those can be stored and exported.
#   encode: through the library's `encode`, for a model that needs more than ids.
#   tokenizer: as the bare tokenizer's ids, with the prompt pooled too, in runs of format 1.
Route = Literal["tokens", "encode", "tokenizer"]


def _load_model(name: str, is_local: bool = False) -> Any:
    from sentence_transformers import SentenceTransformer

    with quiet_if_local(name):
        return SentenceTransformer(
            name,
            device="cpu",
            trust_remote_code=False,
            local_files_only=is_local or Path(name).is_absolute(),
            model_kwargs={"dtype": torch.float32},
        )


def _unread_classes(unread: Unread, labels: Labels) -> list[str]:
    """Those that are mostly in a foreign writing, however small their share of all rows."""
    sizes = np.bincount(labels.codes, minlength=len(labels.names))
    foreign = np.bincount(labels.codes[unread.foreign], minlength=len(labels.names))
    return [labels.names[code] for code in np.flatnonzero((foreign > 1) & (2 * foreign > sizes))]


class Text(Pretrained):
    kind = "text"
    settings_read = ("text_column", "text_columns")
    padding = PADDING

    def __init__(self, model: Any, name: str, route: Route = "tokens") -> None:
        super().__init__()
        self.model = model.eval().requires_grad_(False)
        self.name = name
        self.route = route
        self._replaces = ""  # the default encoder, if that could not read the first texts
        self._prompt: str = model.prompts.get(model.default_prompt_name) or ""
        tokenizer = getattr(model, "tokenizer", None)
        if getattr(tokenizer, "pad_token", "") is None:  # as in GPT-2
            model.tokenizer.pad_token = model.tokenizer.convert_ids_to_tokens(0)
        self._padding_id: int = getattr(tokenizer, "pad_token_id", 0)
        # What is the same for every text, such as the prompt's length.
        features = self._preprocess(_PROBES).items()
        self._constants = {key: value for key, value in features if isinstance(value, int | str)}

    @classmethod
    def before_reading(cls, data: Any, choice: Choice) -> Self | None:
        library = sys.modules.get("sentence_transformers")
        if library is None or not isinstance(choice.encoder, library.SentenceTransformer):
            return None
        return cls(copy.deepcopy(choice.encoder).float().cpu(), HANDED_IN)._checked()._for(choice)

    @classmethod
    def after_reading(cls, inputs: InputFormat, choice: Choice) -> Self | None:
        return cls.create(choice) if inputs.text_column else None

    @classmethod
    def create(cls, choice: Choice) -> Self:
        text = cls._named(choice.encoder or DEFAULT_BACKBONES[cls.kind])
        if choice.encoder or not text._unread(choice.texts).are_too_many():
            return text._for(choice)
        multilingual = cls._named(MULTILINGUAL_BACKBONE)._for(choice)
        multilingual._replaces = text.name
        return multilingual

    @classmethod
    def _named(cls, name: str) -> Self:
        with loading(name, cls.kind) as source:
            random_state = torch.get_rng_state()
            text = cls(_load_model(source), name)
            # The library draws the weights that it cannot find. If any matters, two loads differ.
            if not torch.equal(torch.get_rng_state(), random_state):
                again = cls(_load_model(source, is_local=True), name)
                if not are_alike(text._encode(_PROBES), again._encode(_PROBES)):
                    raise text.cannot_serve("some of its weights did not load, and would be random")
            return text._checked()

    @classmethod
    def load(
        cls, folder: Path, state: Mapping[str, Any], inputs: InputFormat, choice: Choice
    ) -> Self:
        with loading(str(folder), cls.kind) as source:
            text = cls(_load_model(source), choice.encoder, state["route"])
        text.take_layers(state)
        return text

    def take_layers(self, state: Mapping[str, Any]) -> None:
        super().take_layers(state)
        if self.layers:  # this is how the library is asked for them
            self.model.transformers_model.config.output_hidden_states = True

    @torch.no_grad()
    def _for(self, choice: Choice) -> Self:
        """With earlier layers, if they are wanted and the model gives a state for each token."""
        if not choice.joins_layers or self.route != "tokens" or not self.model.transformers_model:
            return self
        tokens = self.tokenize(_PROBES)
        self.model.transformers_model.config.output_hidden_states = True
        features = self._run(tokens)
        states = features.get("all_layer_embeddings") or ()
        if states and all(each.shape[:2] == tokens.shape for each in states):
            self.own_width = features["sentence_embedding"][:, : self.model.truncate_dim].shape[1]
            self.layers = layers.evenly_spaced(len(states), _DEPTHS)
        return self

    @torch.no_grad()
    def _checked(self) -> Self:
        """Chooses the route, by comparing with what the library gives for one text at a time."""
        expected = torch.cat([self._encode([text]) for text in _PROBES])
        has_mask = "attention_mask" in self._preprocess(_PROBES)
        try:
            takes_tokens = has_mask and are_alike(expected, self(self.tokenize(_PROBES)))
        except (KeyError, ValueError):  # one of its modules needs a further feature
            takes_tokens = False
        if not takes_tokens:
            self.route = "encode"
            if not are_alike(expected, self._encode(_PROBES)):
                raise self.cannot_serve("its embedding of a text depends on the others in a batch")
        return self

    def save(self, folder: Path) -> None:
        with quiet_if_local(folder.resolve()):
            self.model.save(str(folder), create_model_card=False)

    def state(self) -> dict[str, Any]:
        return {"route": self.route} | super().state()

    def describe(self) -> str:
        reason = f", since {self._replaces} reads many of these texts as unknown tokens"
        return super().describe() + (reason if self._replaces else "")

    @torch.no_grad()
    def difference_from(self, other: Input) -> str | None:
        """By their embeddings, which also show the tokenizer, the prompt and the pooling."""
        assert isinstance(other, Text)
        if list(self.layers) != list(other.layers):
            return super().difference_from(other)
        rows = Samples(torch.arange(len(_PROBES)), torch.arange(len(_PROBES)))
        own, theirs = (each(each.hold(rows, _PROBES).held) for each in (self, other))
        if not are_alike(own, theirs) or self.model.max_seq_length != other.model.max_seq_length:
            return f"their encoders embed texts differently ({self.name} and {other.name})"
        return None

    def _unread(self, texts: Sequence[str]) -> Unread:
        return find_unread(getattr(self.model, "tokenizer", None), texts)

    def _on_unread(self, texts: Sequence[str], unread: Unread) -> str:
        return (
            f"{self.name} reads {len(unread.rows):,} of {counted(len(texts), 'text')} largely as "
            f"unknown tokens, such as {texts[unread.rows[0]][:40]!r}."
        )

    def check_stage(self, source: Source) -> None:
        part = source.train
        if part.texts is None:
            return
        unread = self._unread(part.texts)
        classes = _unread_classes(unread, part.y) if type(part.y) is Labels else []
        if unread.are_too_many() or classes:
            among = f" That is most of the texts of {listed(classes)}." if classes else ""
            other = _READS_ANY_TEXT if self.name == MULTILINGUAL_BACKBONE else MULTILINGUAL_BACKBONE
            raise UserError(
                f"{part.name}: {self._on_unread(part.texts, unread)}{among} Nothing was learned. "
                "Remove those rows, or fit a new model whose encoder has a wider vocabulary, "
                f"such as --backbone {other} (for an estimator, encoder=)."
            )
        if len(unread.rows):
            warnings.warn(f"{self._on_unread(part.texts, unread)} They teach little.", stacklevel=1)
        if source.test:
            self.check_query(source.test.texts)

    def check_query(self, texts: Sequence[Any] | None) -> None:
        if texts and len((unread := self._unread(texts)).rows):
            sentence = self._on_unread(texts, unread)
            warnings.warn(f"{sentence} Do not rely on the answers for those.", stacklevel=1)

    def _encode(self, texts: list[str]) -> Tensor:
        z: Tensor = self.model.encode(texts, convert_to_tensor=True, show_progress_bar=False)
        return z.float().cpu().clone()

    def _preprocess(self, texts: list[str]) -> Any:
        if self.route != "tokenizer":
            return self.model.preprocess(texts, prompt=self._prompt)
        return self.model.tokenizer(
            [self._prompt + text for text in texts],
            truncation=True,
            max_length=self.model.max_seq_length,
            padding=True,
            return_attention_mask=True,
            return_tensors="pt",
        )

    def tokenize(self, texts: list[str]) -> Tensor:
        """A row of ids for each text, filled up with `PADDING` on the right."""
        rows: list[Tensor] = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            features = self._preprocess(texts[start : start + _TEXTS_AT_ONCE])
            is_token = features["attention_mask"].bool()
            rows += features["input_ids"][is_token].int().split(is_token.sum(dim=1).tolist())
        return pad_sequence(rows, batch_first=True, padding_value=PADDING)

    def hold(self, samples: Samples, texts: Sequence[str] | None) -> Samples:
        if texts is None:
            raise UserError(f"The encoder {self.name} takes texts, and the data holds none.")
        prepare = self._encode if self.route == "encode" else self.tokenize

        def read(rows: Tensor) -> Tensor:
            return prepare(list(scratch.chosen(texts, rows.numpy())))

        return Samples.of(read, samples.y, is_lazy=len(texts) > _MOST_HELD)

    def batches(self, samples: Samples) -> Sequence[Tensor]:
        """Texts of like length go together, so that little is padding."""
        if self.route == "encode":
            return super().batches(samples)

        def lengths_of(rows: Tensor) -> Tensor:
            return (samples[rows] != PADDING).sum(dim=1)

        parts = sharing.each(lengths_of, torch.arange(len(samples)).split(ROWS_AT_ONCE))
        lengths, rows = torch.cat(list(parts)).sort(descending=True, stable=True)
        batches, start = [], 0
        while start < len(rows):
            size = self.batch_factor * _TOKENS_AT_ONCE // max(int(lengths[start]), 1)
            batches.append(rows[start : start + max(size, 1)])
            start += len(batches[-1])
        return batches

    def _features(self, tokens: Tensor) -> dict[str, Tensor]:
        is_token = tokens != PADDING
        if not torch.compiler.is_exporting():
            longest = max(int(is_token.sum(dim=1).max()), 1)
            tokens, is_token = tokens[:, :longest], is_token[:, :longest]
        # Some models count positions by the padding's id.
        input_ids = torch.where(is_token, tokens.long(), self._padding_id)
        return {"input_ids": input_ids, "attention_mask": is_token.long()}

    def _run(self, tokens: Tensor) -> Any:
        features: dict[str, Any] = {**self._features(tokens), **self._constants}
        if torch.compiler.is_exporting() and "prompt_length" in features:
            return self._without_branching(features)
        return self.model(features)

    def forward(self, held: Tensor) -> Tensor:
        if self.route == "encode":
            return held
        features = self._run(held)
        z: Tensor = features["sentence_embedding"]
        z = z[:, : self.model.truncate_dim] if self.route == "tokens" else z
        if not self.layers:
            return z
        is_token = self._features(held)["attention_mask"][:, :, None]
        sums = [(features["all_layer_embeddings"][n] * is_token).sum(dim=1) for n in self.layers]
        return layers.joined(sums, z, _EARLIER_WEIGHT)

    def _without_branching(self, features: dict[str, Any]) -> dict[str, Any]:
        """To leave the prompt out, the library's pooling branches on values, which no graph can."""
        mask = features["attention_mask"]
        is_after_prompt = mask.cumsum(dim=1) > features.pop("prompt_length")
        for module in self.model:
            if not getattr(module, "include_prompt", True):
                features["attention_mask"] = mask * is_after_prompt
            features = module(features)
        return features

    def example(self) -> Tensor:
        if self.route == "encode" or self.model.transformers_model is None:
            raise self.cannot_adapt()
        return self.tokenize(_PROBES[:1])

    def block_outputs(self, x: Tensor) -> Sequence[Tensor]:
        output = self.model.transformers_model(**self._features(x), output_hidden_states=True)
        return list(output.hidden_states)

    def export_entry(self, inputs: InputFormat) -> ExportEntry:
        tokens, definition = self._tokenizer_definition()
        examples = {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens != PADDING).long()}

        def convert(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
            return torch.where(attention_mask > 0, input_ids, PADDING)

        about = {"kind": "text", "prefix": self._prompt, "tokenizer": definition}
        return ExportEntry(examples, convert, about)

    def _tokenizer_definition(self) -> tuple[Tensor, dict[str, Any]]:
        """Some rows of tokens, and a definition for the tokenizers library that gives the same."""
        refusal = UserError(
            f"{self.name} cannot be exported: a tokenizer alone cannot prepare its texts."
        )
        if self.route == "encode" or not hasattr(self.model.tokenizer, "backend_tokenizer"):
            raise refusal
        texts = [*_PROBES, "The start. " + "a " * min(self.model.max_seq_length, 2**15)]
        expected = self.tokenize(texts).long()
        tokenizer = copy.deepcopy(self.model.tokenizer.backend_tokenizer)
        tokenizer.enable_truncation(
            expected.shape[1], direction=self.model.tokenizer.truncation_side
        )
        tokenizer.enable_padding(pad_id=self._padding_id, pad_token="")
        rows = tokenizer.encode_batch([self._prompt + text for text in texts])
        if [row.ids for row in rows] != self._features(expected)["input_ids"].tolist():
            raise refusal
        return self.tokenize(_PROBES).long(), json.loads(tokenizer.to_str())
