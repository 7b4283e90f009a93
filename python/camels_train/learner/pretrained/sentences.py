"""Text encoders: those of sentence-transformers, and any of transformers under mean pooling."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from camels_train.learner.pretrained._quiet import quiet_if_local
from camels_train.learner.pretrained.base import PADDING, TextEncoder

_TEXTS_AT_ONCE = 4096


class SentenceEncoder(TextEncoder):
    def __init__(self, name: str) -> None:
        super().__init__()
        with quiet_if_local(name):
            self.model = SentenceTransformer(
                name,
                device="cpu",
                trust_remote_code=False,
                local_files_only=Path(name).is_absolute(),
                model_kwargs={"dtype": torch.float32},
            )
        self._prompt: str = self.model.prompts.get(self.model.default_prompt_name) or ""
        self._padding_id: int = self.model.tokenizer.pad_token_id or 0
        self(self.tokenize(["a"]))  # so that a model which cannot serve fails here

    def _body(self) -> nn.Module:
        body: nn.Module = self.model[0]
        return body

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        rows: list[Tensor] = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = [self._prompt + text for text in texts[start : start + _TEXTS_AT_ONCE]]
            found = self.model.tokenizer(
                some, truncation=True, max_length=self.model.max_seq_length
            )
            rows += [torch.tensor(ids, dtype=torch.int32) for ids in found["input_ids"]]
        return pad_sequence(rows, batch_first=True, padding_value=PADDING)

    def of_tokens(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        # Some models count positions by this id.
        input_ids = torch.where(attention_mask > 0, input_ids, self._padding_id)
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        z: Tensor = self.model(features)["sentence_embedding"]
        return z

    def description(self) -> dict[str, Any]:
        tokenizer = json.loads(self.model.tokenizer.backend_tokenizer.to_str())
        tokenizer["truncation"] = {
            **{"direction": "Right", "strategy": "LongestFirst", "stride": 0},
            "max_length": self.model.max_seq_length,
        }
        tokenizer["padding"] = {
            **{"direction": "Right", "strategy": "BatchLongest", "pad_to_multiple_of": None},
            **{"pad_id": self._padding_id, "pad_type_id": 0, "pad_token": ""},
        }
        return {"prefix": self._prompt, "tokenizer": tokenizer}

    def save(self, folder: Path) -> None:
        with quiet_if_local(folder.resolve()):
            self.model.save(str(folder), create_model_card=False)
