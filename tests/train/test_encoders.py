"""Our embeddings are those of each encoder's own library, or else the encoder is refused."""

import pickle
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from torch.nn import functional as F

from camels_train import Classifier
from support import backbones, families

pytestmark = [pytest.mark.integrations, pytest.mark.filterwarnings("ignore:.*unknown tokens")]

TINY = {"random_features": 8}
RANDOM = np.random.default_rng(0)
PHOTOS = [
    Image.fromarray(RANDOM.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize(size)
    for size in [(91, 60), (45, 130), (64, 64), (20, 23)]
]
TEXTS = ["Red1", "blue2 GREEN3 red0 red1 blue5", "red2 " * 30, "green1 nothing"]
Y = [0, 1, 0, 1]


def assert_same_embeddings(ours, theirs):
    """To a thousandth of the differences between the inputs."""
    theirs = F.normalize(torch.as_tensor(theirs).flatten(1)).detach().numpy()
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs - theirs.mean(axis=0))


def by_transformers(folder, place, images=PHOTOS, **processing):
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(folder, **processing)
    model = transformers.AutoModel.from_pretrained(folder)
    model.config.mask_ratio = 0.0
    output = model(**processor(images, return_tensors="pt"))
    if place == "pooler":
        return output.pooler_output
    states = output.last_hidden_state
    return states[:, 0] if place == "first" else states.mean(dim=1 if place == "mean" else (2, 3))


@pytest.mark.parametrize("family", families.HUB_IMAGES)
def test_an_image_model_of_transformers(tmp_path, family):
    folder = families.save_hub_images(tmp_path / "model", family)
    Classifier(folder, **TINY).fit(PHOTOS, Y).save(tmp_path / "run")
    theirs = by_transformers(folder, families.HUB_IMAGES[family][-1])
    assert_same_embeddings(Classifier.load(tmp_path / "run").embed(PHOTOS), theirs)


def test_another_image_size_keeps_the_processors_crop(tmp_path):
    folder = families.save_hub_images(tmp_path / "model", "dinov2")
    Classifier(folder, image_size=64, **TINY).fit(PHOTOS, Y).save(tmp_path / "run")
    sizes = {"size": {"shortest_edge": 74}, "crop_size": {"height": 64, "width": 64}}
    theirs = by_transformers(folder, "pooler", **sizes)
    assert_same_embeddings(Classifier.load(tmp_path / "run").embed(PHOTOS), theirs)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("test_resnet", {"crop_mode": "center", "crop_pct": 0.875}),
        ("test_convnext", {"crop_mode": "squash", "crop_pct": 0.8, "interpolation": "bilinear"}),
        ("test_byobnet", {"crop_mode": "border", "crop_pct": 0.9}),
        ("test_efficientnet", {"crop_pct": 1.15}),
        ("test_nfnet", {"input_size": (3, 64, 96)}),
        ("test_resnet", {"input_size": (1, 64, 64), "mean": (0.4,), "std": (0.2,)}),
        ("test_vit", {}),
    ],
)
def test_an_image_model_of_timm(tmp_path, name, data):
    import timm

    folder = families.save_timm(tmp_path / "model", name, **data)
    Classifier(folder, **TINY).fit(PHOTOS, Y).save(tmp_path / "run")
    channels = data.get("input_size", [3])[0]
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = [transform(photo.convert("RGB" if channels == 3 else "L")) for photo in PHOTOS]
    assert_same_embeddings(
        Classifier.load(tmp_path / "run").embed(PHOTOS), model(torch.stack(images))
    )


@pytest.mark.parametrize("family", ["dinov2", "mobilevit", "timm"])
def test_an_array_of_the_encoders_size_is_not_cropped_again(tmp_path, family):
    if family == "timm":
        folder = families.save_timm(tmp_path, "test_resnet", crop_pct=0.8)
    else:
        folder = families.save_hub_images(tmp_path, family)
    model = Classifier(folder, **TINY).fit(PHOTOS, Y)
    cropped = np.stack([model.learner_.network.encoder.frame(photo) for photo in PHOTOS])
    rgb = cropped[:, ::-1] if family == "mobilevit" else cropped
    np.testing.assert_array_equal(model.embed(rgb), model.embed(PHOTOS))


def test_paths_pil_images_and_arrays_are_embedded_alike(tmp_path):
    model = Classifier(families.save_hub_images(tmp_path / "model", "dinov2"), **TINY)
    photos = [photo.resize((50, 40)) for photo in PHOTOS]
    paths = [tmp_path / f"{number}.png" for number in range(4)]
    for photo, path in zip(photos, paths, strict=True):
        photo.save(path)
    array = np.stack(photos)
    expected = model.fit(photos, Y).embed(photos)
    for x in (paths, np.array(paths, str), array, torch.tensor(array).permute(0, 3, 1, 2) / 255):
        np.testing.assert_array_equal(model.fit(x, Y).embed(x), expected)
        np.testing.assert_array_equal(model.partial_fit(photos, Y).embed(paths), expected)
    with pytest.raises(ValueError, match=r"could not read the image gone\.png"):
        model.partial_fit([paths[0], "gone.png"], [0, 1])
    with pytest.raises(ValueError, match=r"could not read the image a\.heic"):
        model.fit([*map(str, paths[:2]), "a.heic", "b"], Y)


@pytest.mark.parametrize(
    "family",
    [
        *("bare", "gpt2", "roberta", "t5", "left padding", "chat template", "prompt left out"),
        *("cls", "lasttoken", "dense", "own length", "truncated", "static"),
    ],
)
def test_a_text_model(tmp_path, family):
    from sentence_transformers import SentenceTransformer

    folder = families.save_sentences(tmp_path, family)
    Classifier(folder, **TINY).fit(TEXTS, Y).save(tmp_path / "run")
    model = SentenceTransformer(folder, device="cpu")
    if family == "gpt2":
        model.tokenizer.pad_token = "[PAD]"
    theirs = model.encode([text.strip() for text in TEXTS], batch_size=1)
    assert_same_embeddings(Classifier.load(tmp_path / "run").embed(TEXTS), theirs)


def test_a_sentence_transformer_may_be_handed_in_and_is_saved_whole(tmp_path):
    from sentence_transformers import SentenceTransformer

    own = SentenceTransformer(families.save_sentences(tmp_path, "dense"), device="cpu")
    Classifier(own, **TINY).fit(TEXTS, Y).save(tmp_path / "run")
    assert_same_embeddings(Classifier.load(tmp_path / "run").embed(TEXTS), own.encode(TEXTS))
    assert clone(Classifier.load(tmp_path / "run")).fit(TEXTS, Y).embed(TEXTS).shape == (4, 8)
    assert all(weight.requires_grad for weight in own.parameters())


def without_weights(folder, part):
    from safetensors.torch import load_file, save_file

    weights = load_file(path := Path(folder, "model.safetensors"))
    save_file({k: w.clone() for k, w in weights.items() if part not in k}, path, {"format": "pt"})
    return folder


def assert_refused(folder, x, reason, **settings):
    with pytest.raises(ValueError, match=f"{re.escape(folder)} .*{reason}"):
        Classifier(folder, **TINY, **settings).fit(x, Y)


def test_a_model_whose_weights_did_not_load_is_refused_but_an_unused_pooler_may_be_missing(
    tmp_path,
):
    bert = without_weights(backbones.save_bert(tmp_path / "bert"), "pooler")
    Classifier(bert, **TINY).fit(TEXTS, Y)
    assert_refused(without_weights(bert, "layer.2."), TEXTS, "weights did not load")
    dinov2 = families.save_hub_images(tmp_path / "dinov2", "dinov2")
    assert_refused(without_weights(dinov2, "cls_token"), PHOTOS, "lacks some of its weights")


def test_a_model_that_cannot_be_served_rightly_is_refused(tmp_path):

    assert_refused(families.save_sentences(tmp_path / "a", "fnet"), TEXTS, "others in a batch")
    any_size = families.save_hub_images(tmp_path / "b", "dinov2", do_center_crop=False)
    assert_refused(any_size, PHOTOS, "does not bring all images to one size")
    vit = families.save_hub_images(tmp_path / "c", "vit")
    with mock.patch.object(torch.nn.Dropout, "forward", lambda _, x: F.dropout(x, 0.5)):
        assert_refused(vit, PHOTOS, "differently each time")
    for family in ("albert", "static"):
        folder = families.save_sentences(tmp_path / family, family)
        assert_refused(folder, TEXTS, "no last stage", adapt=True)


def trained_by_adapting(folder, x):
    model = Classifier(folder, adapt=True, **TINY).fit(x, Y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).embed(x), model.embed(x))
    return [name.removeprefix("model.") for name in model.learner_.network.trained]


@pytest.mark.parametrize(
    ("name", "side", "parts"),
    [
        ("test_resnet", 32, {"layer4"}),
        ("test_vit", 32, {"blocks.4", "blocks.5", "norm"}),
        ("regnetx_002", 32, {"s4"}),
        ("levit_128s", 0, {"stages.2"}),
        ("inception_v3", 80, {"Mixed_7a", "Mixed_7b", "Mixed_7c"}),
        ("hrnet_w18_small", 32, {"stage4", "incre_modules", "downsamp_modules", "final_layer"}),
    ],
)
def test_adapting_trains_the_last_stage_of_a_model_of_timm(tmp_path, name, side, parts):
    data = {"input_size": (3, side, side)} if side and "vit" not in name else {}
    trained = trained_by_adapting(families.save_timm(tmp_path, name, **data), PHOTOS)
    assert {re.match(r"(blocks\.|stages\.)?\w+", name)[0] for name in trained} == parts


@pytest.mark.parametrize(
    ("family", "parts"),
    [("regnet", {"stages.3"}), ("dinov2", {"layer.3", "layernorm"}), ("bare", {"layer.3"})],
)
def test_adapting_trains_the_last_stage_of_a_model_of_transformers(tmp_path, family, parts):
    if family == "bare":
        trained = trained_by_adapting(families.save_sentences(tmp_path, family), TEXTS)
    else:
        trained = trained_by_adapting(families.save_hub_images(tmp_path, family), PHOTOS)
    assert {
        re.search(r"(stages|layer)s?\.\d|^layernorm", name)[0].replace("layers", "layer")
        for name in trained
    } == parts


def test_an_adapted_run_opens_after_its_library_has_renamed_the_layers(tmp_path):
    x, y = backbones.digit_images(range(3), slice(400))
    folder = families.save_hub_images(tmp_path / "model", "dinov2")
    model = Classifier(folder, adapt=True, epochs=1, **TINY).fit(x, y)
    assert model.learner_.history[0]["encoder_moved"]
    model.save(tmp_path / "run")
    stage = torch.load(path := tmp_path / "run" / "model-1" / "stage-1.pt")
    trained = stage["model"]["trained"]
    stage["model"]["trained"] = {
        name.replace("attention.", "attention.earlier_"): trained[name] for name in sorted(trained)
    }
    assert len(stage["model"]["trained"].keys() - trained.keys()) == 8
    torch.save(stage, path)
    np.testing.assert_array_equal(Classifier.load(tmp_path / "run").embed(x), model.embed(x))
