"""Text that an encoder reads as unknown tokens is never fitted or answered in silence."""

import json
import warnings
from pathlib import Path

import pandas as pd
import pytest

import camels_train
from camels_train import Classifier, Regressor
from camels_train.config.fitting import DEFAULT_BACKBONES
from camels_train.errors import UserError
from camels_train.learner.inputs import text
from support import backbones

pytestmark = pytest.mark.integrations

TINY = {"random_features": 64}
THAI = ["อาหารหวาน", "ราคาแพง"] * 4, ["good", "bad"] * 4
KNOWN = backbones.sentences(["red", "blue"], 100)


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    narrow = backbones.save_bert(tmp_path_factory.mktemp("narrow"))
    wide = backbones.save_bert(tmp_path_factory.mktemp("wide"), [*backbones.WORDS, *THAI[0][:2]])
    return narrow, wide


@pytest.fixture(autouse=True)
def small_defaults(encoders, monkeypatch):
    monkeypatch.setitem(DEFAULT_BACKBONES, "text", encoders[0])
    monkeypatch.setattr(text, "MULTILINGUAL_BACKBONE", encoders[1])


def with_known(texts, labels):
    return KNOWN[0] + texts, KNOWN[1] + labels


@pytest.mark.parametrize("data", [THAI, with_known(*THAI)], ids=["all", "some"])
def test_the_default_gives_way_to_an_encoder_that_reads_the_texts(tmp_path, encoders, data):
    said = []
    camels_train.fit(tmp_path, data, on_note=said.append, **TINY)
    assert f"Encoder: {encoders[1]}, since {encoders[0]} reads" in "".join(said)
    reopened = Classifier.load(tmp_path)
    assert reopened.get_params()["encoder"] == str(tmp_path / "model-1" / "backbone")
    assert json.loads((tmp_path / "fit.json").read_text())["settings"]["backbone"].endswith(
        Path(encoders[1]).name
    )
    assert reopened.predict(THAI[0]).tolist() == THAI[1]


def test_a_regressor_chooses_likewise(encoders):
    model = Regressor(**TINY).fit(THAI[0], [1.0, 9.0] * 4)
    assert model.learner_.settings.backbone == encoders[1]


def test_an_encoder_that_was_named_is_not_replaced(command, encoders):
    pd.DataFrame({"text": THAI[0], "label": THAI[1]}).to_csv("d.csv", index=False)
    said = command.error(f"fit run --data d.csv --text-column text --backbone {encoders[0]}")
    assert "8 of 8 texts largely as unknown tokens" in said
    assert f"--backbone {encoders[1]}" in said
    assert not (command.folder / "run" / "fit.json").exists()


def test_writing_that_neither_default_knows_is_refused():
    with pytest.raises(UserError, match="--backbone FacebookAI/roberta-base"):
        Classifier(**TINY).fit(["ᏣᎳᎩ", "ᎣᏏᏲ"], ["a", "b"])


@pytest.mark.parametrize(
    "data",
    [
        THAI,
        (THAI[0][:1], ["red"]),
        ([f"red1 red2 {each}" for each in THAI[0]], THAI[1]),  # one unknown token of three
        with_known(THAI[0][:2], ["rare", "rare"]),
        (["😀", "😡"] * 4, THAI[1]),
        (["ACGT" * 30, "TTGA" * 30] * 4, THAI[1]),
    ],
    ids=["all", "one row", "long words", "a small class", "emoji alone", "too long a word"],
)
def test_a_later_stage_that_cannot_be_read_changes_nothing(encoders, data):
    model = Classifier(**TINY).fit(*KNOWN)
    before = model.predict_proba(KNOWN[0][:5])
    with pytest.raises(UserError, match=f"unknown tokens.*--backbone {encoders[1]}"):
        model.partial_fit(*data)
    assert (model.predict_proba(KNOWN[0][:5]) == before).all()


def test_emoji_among_words_pass_without_a_remark(encoders):
    texts = [each + ["😀", " 👍🏽👍🏽 🎉", " ❤️"][row % 3] for row, each in enumerate(KNOWN[0])]
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = Classifier(**TINY).fit(texts, KNOWN[1]).partial_fit(texts[:3], KNOWN[1][:3])
        model.predict(texts)
    assert model.learner_.settings.backbone == encoders[0]


def test_stray_texts_are_learned_and_answered_with_a_warning(encoders):
    with pytest.warns(UserWarning, match="11 of 111 texts largely as unknown tokens"):
        model = Classifier(**TINY).fit(*with_known(["👍"] * 10 + THAI[0][:1], ["red"] * 11))
    assert model.learner_.settings.backbone == encoders[0]
    with pytest.warns(UserWarning, match=f"1 of 2 texts .* such as '{THAI[0][1]}'"):
        assert model.predict([KNOWN[0][0], THAI[0][1]])[0] == KNOWN[1][0]
