"""Finding the texts that a tokenizer turns into unknown tokens, of which a model learns nothing."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from camels_train.data.inputs import Array

_TEXTS_AT_ONCE, _CHARACTERS_READ = 1024, 1000
_MOST_LOST_LETTERS = 0.25  # of a text. Japanese loses about that much to an English vocabulary.
_MOST_FOREIGN_TEXTS = 0.05
_FEWEST_TEXTS = 4  # in a smaller stage, most may be lone emoji by chance


class Unread(NamedTuple):
    """Each has a flag for each text."""

    foreign: Array  # the vocabulary lacks much of its writing
    blank: Array  # nothing of it is known, as of a lone emoji

    @property
    def rows(self) -> Array:
        return np.flatnonzero(self.foreign | self.blank)

    def are_too_many(self) -> bool:
        """A stray text is not too many, and neither are emoji among words."""
        count, foreign = len(self.foreign), int(self.foreign.sum())
        are_most_blank = count >= _FEWEST_TEXTS and 2 * int(self.blank.sum()) > count
        return (
            are_most_blank or foreign == count > 0 or foreign > max(_MOST_FOREIGN_TEXTS * count, 1)
        )


def find_unread(tokenizer: Any, texts: Sequence[str]) -> Unread:
    """``tokenizer`` is that of a SentenceTransformer. Only a fast one says what a token covers."""
    from tokenizers import Tokenizer

    found = Unread(np.zeros(len(texts), bool), np.zeros(len(texts), bool))
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        return found
    token = getattr(tokenizer, "unk_token", None) or getattr(backend.model, "unk_token", None)
    if token is None:
        return found
    unknown = backend.token_to_id(token)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        batch = [text[:_CHARACTERS_READ] for text in texts[start : start + _TEXTS_AT_ONCE]]
        encodings = backend.encode_batch(batch, add_special_tokens=False)
        for row, (text, encoding) in enumerate(zip(batch, encodings, strict=True), start):
            if unknown not in encoding.ids:
                continue
            # An emoji makes the word that it touches unknown too, so the words are tried alone.
            words = "".join(each if _is_of_a_word(each) else " " for each in text)
            alone = backend.encode(words, add_special_tokens=False)
            found.foreign[row] = _lost_share(words, alone, unknown) > _MOST_LOST_LETTERS
            found.blank[row] = _lost_share(text, encoding, unknown) == 1
    return found


def _is_of_a_word(character: str) -> bool:
    return unicodedata.category(character) in ("Lu", "Ll", "Lt", "Lm", "Lo", "Mn", "Mc", "Nd")


def _lost_share(text: str, encoding: Any, unknown: int) -> float:
    """Of the letters, digits and symbols. One unknown token may stand for a whole sentence."""
    covered: set[int] = set()
    lost: set[int] = set()
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        places = [at for at in range(start, end) if unicodedata.category(text[at])[0] in "LNS"]
        covered.update(places)
        if token == unknown:
            lost.update(places)
    return len(lost) / max(len(covered), 1)
