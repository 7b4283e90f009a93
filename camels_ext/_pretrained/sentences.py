"""A SentenceTransformer, which takes a list of texts or the features that it made of them."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from camels_ext._pretrained.reader import Reader, as_one_token, is_for_each_token, padded_last
from camels_ext._tokens import Embedded

# The model writes these into the features that it is given.
_OUTPUTS = "sentence_embedding", "token_embeddings"
_SETTINGS = "settings"


class Sentences(Reader):
    gives_sentences = True

    def storable(self, x: Any) -> Any:
        """Features, unless the model makes none that have a row for each text."""
        if isinstance(x, Mapping) and not any(isinstance(part, Tensor) for part in x.values()):
            if len(x) != 1:
                raise TypeError(f"give one column of texts, not all of {sorted(x)}")
            (x,) = x.values()
        if not isinstance(x, Mapping):
            features = self._preprocess(x)
            if "attention_mask" not in features:
                return x
            x = features
        if _SETTINGS in x:
            return x
        # Features hold settings of the whole batch, such as a prompt's length. Each row gets them.
        settings = {key: part for key, part in x.items() if isinstance(part, str | int)}
        parts = {key: part for key, part in x.items() if key not in (*settings, *_OUTPUTS)}
        rows = len(next(iter(parts.values())))
        return parts | {_SETTINGS: [json.dumps(settings)] * rows}

    def __call__(self, x: Any) -> Embedded:
        output = self._of_features(x) if isinstance(x, Mapping) else self._of_texts(x)
        if "sentence_embedding" not in output:
            raise TypeError(
                f"{type(self.model).__name__} gives no embedding of a sentence. Anchor the "
                "transformers model inside it, with a tokenizer's batches."
            )
        rows, tokens = output["sentence_embedding"], output.get("token_embeddings")
        mask = output.get("attention_mask")
        is_sparse = hasattr(self.model, "sparsity")  # its tokens are as wide as the vocabulary
        if is_sparse or tokens is None or mask is None or not is_for_each_token(tokens, mask):
            return as_one_token(rows)
        return Embedded(rows, tokens, mask != 0, "sentences")

    def _preprocess(self, texts: Any) -> dict[str, Any]:
        prompt = self.model.prompts.get(self.model.default_prompt_name)
        return dict(self.model.preprocess(list(texts), prompt=prompt))

    def _of_texts(self, texts: Any) -> dict[str, Tensor]:
        features = self._preprocess(texts)
        for key, part in features.items():
            features[key] = part.to(self.model.device) if isinstance(part, Tensor) else part
        return dict(self.model(features))

    def _of_features(self, x: Mapping[str, Any]) -> dict[str, Tensor]:
        """Rows that share their settings share a pass."""
        features = padded_last(self.storable(x))
        settings, outputs, order = features.pop(_SETTINGS), [], []
        for own in dict.fromkeys(settings):
            rows = [row for row, each in enumerate(settings) if each == own]
            some = {key: part[rows] for key, part in features.items()}
            outputs.append(self.model(some | json.loads(own)))
            order += rows
        places = torch.tensor(order).argsort()
        names = (name for name in (*_OUTPUTS, "attention_mask") if name in outputs[0])
        return {name: torch.cat([output[name] for output in outputs])[places] for name in names}
