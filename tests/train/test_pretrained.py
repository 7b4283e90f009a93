"""`camels fit` on images and text."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import camels_train
from support import backbones
from support.fitted_runs import SMALL, TEST, TRAIN

pytestmark = pytest.mark.integrations


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return backbones.save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return backbones.save_timm(tmp_path_factory.mktemp("resnet"))


def test_the_default_text_encoder_gives_its_own_embeddings(command):
    from sentence_transformers import SentenceTransformer

    texts = ["my card has not arrived", "where is my new card?", "what is the euro rate", "=1+1"]
    pd.DataFrame({"text": texts, "category": ["card", "card", "rate", "sum"]}).to_csv("a.csv")
    assert command("fit run --data a.csv --random-features 64").exit_code == 0
    Path("today.txt").write_text(
        "still waiting for the card, sadly\n\nhow many euros for a pound\n"
    )
    rows = [row.split(",")[:2] for row in command("predict run today.txt").stdout.splitlines()]
    assert rows[1:] == [["line 1", "card"], ["line 3", "rate"]]
    texts.append("a long text " * 200)
    theirs = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(
        texts
    )
    np.testing.assert_allclose(
        camels_train.load("run").predict(texts).embeddings, theirs, atol=1e-5
    )


@pytest.mark.parametrize("kind", ["vit", "test_resnet", "test_vit"])
def test_an_image_encoder_takes_another_size_and_outlives_its_source(tmp_path, kind):
    folder = tmp_path / "source"
    backbones.save_vit(folder) if kind == "vit" else backbones.save_timm(folder, kind)
    photos = backbones.write_images(tmp_path / "photos", range(3), slice(40))
    fitted = {
        size: camels_train.fit(
            tmp_path / str(size), photos, backbone=folder, image_size=size, **SMALL
        )
        for size in (0, 64)
    }
    own_size, other = (results.model.predict(photos).embeddings for results in fitted.values())
    assert not torch.allclose(own_size, other, atol=1e-3)
    shutil.rmtree(folder)
    for size, results in fitted.items():
        with mock.patch("socket.socket.connect", side_effect=AssertionError):
            reopened = camels_train.load(tmp_path / str(size)).predict(photos)
        torch.testing.assert_close(reopened[1:], results.model.predict(photos)[1:])


@pytest.mark.parametrize("modality", ["images", "text"])
def test_a_models_own_code_never_runs(tmp_path, modality):
    (backbones.save_vit if modality == "images" else backbones.save_bert)(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    x = ["red1", "blue1"] if modality == "text" else np.zeros((2, 8, 8))
    with pytest.raises(ValueError, match="never runs such code"):
        camels_train.fit(tmp_path / "run", (x, [0, 1]), backbone=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_failed_download_says_what_to_do(command):
    backbones.write_images(command.folder / "photos", range(2), slice(12))
    with mock.patch("timm.create_model", side_effect=ConnectionError("no route")):
        said = command.error("fit run --data photos --backbone resnet18.a1_in1k")
    assert "hf download" in said
    assert "no route" in said
    assert not (command.folder / "run").exists()


@pytest.mark.parametrize("modality", ["images", "text"])
def test_the_trunk_and_a_copy_of_the_tail_are_the_encoder(tmp_path, resnet, bert, modality):
    is_text = modality == "text"
    data = (
        backbones.sentences(["red", "blue"], 90)
        if is_text
        else backbones.digit_images(range(3), slice(300))
    )
    settings = {"backbone": bert} if is_text else {"backbone": resnet, "image_size": 32}
    frozen = camels_train.fit(tmp_path / "frozen", data, **settings, **SMALL).model
    adapted = camels_train.fit(tmp_path / "adapted", data, adapt=True, **settings, **SMALL).model
    assert isinstance(adapted.network.trunk, torch.nn.Identity) == is_text
    assert all(("layer.3." if is_text else "layer4.") in name for name in adapted.network.trained)
    reopened = camels_train.load(tmp_path / "adapted")
    torch.testing.assert_close(reopened.predict(data[0])[1:], adapted.predict(data[0])[1:])
    assert not torch.allclose(
        reopened.predict(data[0]).embeddings, frozen.predict(data[0]).embeddings, atol=1e-3
    )
    reopened.network.mixture = [1.0, 0.0]
    torch.testing.assert_close(
        reopened.predict(data[0]).confidence, frozen.predict(data[0]).confidence, atol=1e-3, rtol=0
    )


def in_stages(run, stages, test, **settings):
    """With the earlier layers, training a random encoder's last stage has nothing left to add."""
    results = camels_train.fit(run, stages[0], image_size=32, layers="last", **SMALL, **settings)
    for stage in stages[1:]:
        results = camels_train.learn(run, stage)
    return results, camels_train.evaluate(run, test)["scores"][-1]


@pytest.mark.parametrize("change", ["classes", "domain"])
def test_adapting_beats_the_frozen_head_and_a_wrecked_encoder_does_not_count(
    tmp_path, resnet, change
):
    if change == "classes":
        stages = [backbones.digit_images(classes, TRAIN) for classes in (range(5), range(5, 10))]
        test = backbones.digit_images(range(10), TEST)
    else:
        (x, y), (test_x, test_y) = (
            backbones.digit_images(range(10), part) for part in (TRAIN, TEST)
        )
        stages = [(x[:600], y[:600]), (255 - x[600:], y[600:])]
        test = np.concatenate([test_x, 255 - test_x]), np.tile(test_y, 2)
    _, frozen = in_stages(tmp_path / "frozen", stages, test, backbone=resnet)
    results, adapted = in_stages(tmp_path / "adapted", stages, test, backbone=resnet, adapt=True)
    assert adapted > frozen + 0.005
    assert results["earlier"]["source"] == "stored"
    others = test[0][5:], test[1][5:]  # than those which now get another class
    before = camels_train.evaluate(tmp_path / "adapted", others)["scores"][-1]
    tiny = camels_train.learn(tmp_path / "adapted", (test[0][:5], np.full(5, 77)))
    assert not tiny["encoder_moved"]
    assert tiny["adapted_share"] == results["adapted_share"]
    assert camels_train.evaluate(tmp_path / "adapted", others)["scores"][-1] > before - 0.02
    results, wrecked = in_stages(
        tmp_path / "wrecked", stages, test, backbone=resnet, adapt=True, lr=30, lambda_anchor=0
    )
    assert (results["adapted_share"], wrecked) == (0, frozen)


def test_a_few_rows_keep_the_mixture_though_too_few_are_stored_to_check_it(tmp_path, resnet):
    x, y = backbones.digit_images(range(10), TRAIN)
    settings = {"backbone": resnet, "image_size": 32, "layers": "last", "buffer": 40}
    first = camels_train.fit(tmp_path, (x[5:], y[5:]), adapt=True, **settings, **SMALL)
    tiny = camels_train.learn(tmp_path, (x[:5], y[:5]))
    assert tiny["adapted_share"] == first["adapted_share"] > 0


def test_texts_of_other_lengths_join_the_memory(tmp_path, bert):
    camels_train.fit(
        tmp_path,
        backbones.sentences(["red", "blue"], 100, 5),
        backbone=bert,
        adapt=True,
        buffer=40,
        **SMALL,
    )
    for colour, longest in [("green", 30), ("grey", 4)]:
        assert camels_train.learn(tmp_path, backbones.sentences([colour], 100, longest))[
            "encoder_moved"
        ]
    test = backbones.sentences(["red", "blue", "green", "grey"], 100, seed=1)
    assert camels_train.evaluate(tmp_path, test)["scores"][-1] > 0.85


def test_images_beyond_the_cache_give_the_same_model(tmp_path, resnet):
    photos = backbones.write_images(tmp_path / "photos", range(3), slice(300))
    held, lazy = (
        camels_train.fit(
            tmp_path / str(cache),
            photos,
            backbone=resnet,
            image_size=32,
            adapt=True,
            epochs=1,
            image_cache=cache,
            **SMALL,
        )
        for cache in (100, 0)
    )
    torch.testing.assert_close(
        held.model.predict(photos)[1:], lazy.model.predict(photos)[1:], atol=1e-3, rtol=0
    )


def test_frozen_embeddings_are_computed_once(tmp_path, resnet):
    from camels_train.learner.inputs.image_encoder import Pixels

    x, y = backbones.digit_images(range(3), slice(300))
    with mock.patch.object(Pixels, "forward", autospec=True, side_effect=Pixels.forward) as spy:
        camels_train.fit(tmp_path, (x[:50], y[:50]), backbone=resnet, image_size=32, **SMALL)
        camels_train.learn(tmp_path, (x[50:], y[50:]))
        camels_train.evaluate(tmp_path, (x, y))
    probes = 3  # a new run tries the encoder on two images, and finds its width on a third
    assert sum(len(call.args[1]) for call in spy.call_args_list) == 2 * len(x) + probes


@pytest.mark.parametrize(
    ("count", "columns", "header"),
    [
        (1, ["text"], False),
        (3, ["text"], False),
        (3, ["text", "label"], False),
        (3, ["text"], True),
    ],
)
def test_no_text_to_forget_is_taken_for_a_header(tmp_path, count, columns, header):
    texts = [f"red{n % 3} green{n % 5} blue{n % 4}" for n in range(40)]
    frame = pd.DataFrame({"text": texts, "label": ["yes", "no"] * 20})
    encoder = backbones.save_bert(tmp_path / "bert")
    camels_train.fit(tmp_path / "run", frame, backbone=encoder, **SMALL)
    frame[columns][:count].to_csv(tmp_path / "erase.csv", index=False, header=header)
    stage = camels_train.forget(tmp_path / "run", tmp_path / "erase.csv")
    assert (stage["rows"], stage["never_learned"]) == (count, 0)
