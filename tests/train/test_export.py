"""An exported model, served by the example with onnxruntime, answers as ours does."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

import camels_train
from camels_train import pixels
from support import backbones, families
from support.fitted_runs import SMALL, X, Y, digits, trips
from support.pictures import save_big_endian_tiff, save_deep_colour

pytestmark = pytest.mark.integrations


def known_of(path, prepare):
    """``prepare`` makes the inputs from the metadata's ``preprocessing``."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    about = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    return session.run(["known"], prepare(about))[0]


def assert_served_alike(run, theirs, ours, stage=None):
    from serve_onnx import images, serve, texts

    model, path = camels_train.load(run, stage=stage), str(camels_train.export(run, stage=stage))
    classes, probabilities = serve(path, theirs)
    expected = model.predict(ours)
    assert [classes[best] for best in probabilities.argmax(axis=1)] == expected.labels
    np.testing.assert_allclose(probabilities.max(axis=1), expected.confidence, atol=2e-3)
    np.testing.assert_allclose(serve(path, theirs[:1])[1][0], probabilities[0], atol=2e-3)
    prepare = texts if model.inputs.text_column is not None else images
    known = known_of(path, lambda about: prepare(theirs, about))
    np.testing.assert_allclose(known, expected.known, atol=2e-3)


def test_text_from_an_earlier_stage(tmp_path):
    bert, run = backbones.save_bert(tmp_path / "bert"), tmp_path / "run"
    camels_train.fit(run, backbones.sentences(["red", "blue"], 40), backbone=bert, **SMALL)
    camels_train.learn(run, backbones.sentences(["green"], 20))
    texts = [*backbones.sentences(["red", "blue", "green"], 9, longest=30, seed=1)[0], "", "Grüße"]
    assert_served_alike(run, texts, texts, stage=1)


def test_images_with_both_encoders_voting(tmp_path, monkeypatch):
    monkeypatch.setattr("camels_train.learner.mixing.choose_mixture", lambda *_: [0.3, 0.6])
    resnet, run = backbones.save_timm(tmp_path / "resnet"), tmp_path / "run"
    first, second = (
        backbones.write_images(tmp_path / str(c), c, slice(450)) for c in ([0, 1], [2, 3])
    )
    camels_train.fit(run, first, backbone=resnet, image_size=32, adapt=True, epochs=1, **SMALL)
    camels_train.learn(run, second)
    assert_served_alike(run, sorted(map(str, second.glob("*/*"))), second)


@pytest.mark.filterwarnings("ignore:.*not learned")
@pytest.mark.parametrize("time_column", ["", "start"])
def test_a_table_with_every_kind_of_column(command, time_column):
    from serve_onnx import serve, table

    settings = {"label_column": "fare", "target": "regression", "time_column": time_column}
    if time_column:
        camels_train.fit("run", trips(300), **settings, **SMALL)
    else:
        camels_train.train(trips(300), out="run", epochs=3, **settings)
    trips(200, ("Rome", "Bern", None), seed=1).to_csv("today.csv", index=False)
    assert command("export run --out m.onnx").exit_code == 0
    assert "exists" in command.error("export run --out m.onnx")
    model = camels_train.load("run")
    expected = model.predict("today.csv")
    np.testing.assert_allclose(
        serve("m.onnx", ["today.csv"])[1], expected.values, atol=2e-3, rtol=0
    )
    if not time_column:
        with pytest.raises(ValueError, match="Its rates are: none"):
            serve("m.onnx", ["today.csv"], reject=0.1)
        return
    known = known_of("m.onnx", lambda about: table(["today.csv"], about))
    np.testing.assert_allclose(known, expected.known, atol=1e-4)
    values = model.predict("today.csv", reject=0.1).values
    assert 0 < values.isnan().sum() < len(values)
    np.testing.assert_allclose(serve("m.onnx", ["today.csv"], 0.1)[1], values, atol=2e-3, rtol=0)


def test_a_wide_table_rejects_alike_and_its_export_holds_only_what_answers(tmp_path):
    import onnx

    from serve_onnx import serve, table

    frame, run, rows = digits(range(10), slice(None)), tmp_path / "run", tmp_path / "rows.csv"
    cells = frame.drop(columns="label")
    frame = frame.join([(cells**2).add_prefix("square"), (cells**0.5).add_prefix("root")])
    camels_train.fit(run, frame[:600].replace("zero", "a retired class"), **SMALL)
    camels_train.learn(run, frame[600:700].query("label != 'zero'"))
    model = camels_train.forget(run, class_name="a retired class").model
    assert model.network.head.in_features > 127  # too many to whiten
    frame[1500:].to_csv(rows, index=False)
    path = camels_train.export(run)
    expected = model.predict(rows, reject=0.05)
    known = known_of(path, lambda about: table([rows], about))
    np.testing.assert_allclose(known, expected.known, atol=1e-4)
    classes, chances = serve(path, [rows], reject=0.05)
    assert ["" if np.isnan(c).all() else classes[c.argmax()] for c in chances] == expected.labels
    assert "" in expected.labels

    file, content = onnx.load(path), path.read_bytes()
    metadata = {entry.key: json.loads(entry.value) for entry in file.metadata_props}
    assert metadata.keys() == {
        "camels_format_version",
        "classes",
        "preprocessing",
        "known_thresholds",
    }
    assert metadata["camels_format_version"] == 1
    assert metadata["known_thresholds"]["0.05"] == model.known_threshold(0.05)
    assert b"retired" not in content
    assert model.seen.ledger.fingerprints.inputs[0].tobytes() not in content
    assert model.seen.ledger.hasher.salt.encode() not in content
    # Beside vectors, it has the random features, and the nine classes' weights and means.
    width = model.network.head.in_features
    matrices = [sorted(each.dims) for each in file.graph.initializer if len(each.dims) > 1]
    assert sorted(each for each in matrices if each[0] > 1) == [
        [9, width],
        [9, width + 129],
        [128, width],
    ]
    assert max(max(each.dims, default=0) for each in file.graph.initializer) == width + 129


def test_arrays_are_standardised_in_the_graph(tmp_path):
    import onnxruntime

    expected = camels_train.fit(tmp_path, (X[:300], Y[:300]), **SMALL).model.predict(X[300:])
    session = onnxruntime.InferenceSession(camels_train.export(tmp_path))
    probabilities, embeddings, known = session.run(None, {"x": X[300:].astype(np.float32)})
    np.testing.assert_allclose(probabilities.max(axis=1), expected.confidence, atol=2e-3)
    np.testing.assert_allclose(embeddings, expected.embeddings, atol=1e-5)
    np.testing.assert_allclose(known, expected.known, atol=1e-4)


@pytest.mark.parametrize("family", ["prompt left out", "own length", "truncated"])
def test_a_sentence_models_own_ways_are_exported(tmp_path, family):
    model, run = families.save_sentences(tmp_path, family), tmp_path / "run"
    camels_train.fit(run, backbones.sentences(["red", "blue"], 40), backbone=model, **SMALL)
    texts = backbones.sentences(["red", "blue"], 9, longest=30, seed=1)[0]
    assert_served_alike(run, texts, texts)


@pytest.mark.parametrize("family", ["static", "chat template"])
def test_texts_that_a_tokenizer_alone_cannot_prepare_are_refused(tmp_path, family):
    model, run = families.save_sentences(tmp_path, family), tmp_path / "run"
    camels_train.fit(run, backbones.sentences(["red", "blue"], 40), backbone=model, **SMALL)
    with pytest.raises(ValueError, match="a tokenizer alone cannot"):
        camels_train.export(run)


@pytest.mark.parametrize(
    ("model", "data", "has_plain_framing"),
    [
        ("test_resnet", {"crop_pct": 0.875}, True),
        ("test_resnet", {"crop_mode": "squash", "crop_pct": 1.0}, True),
        ("test_resnet", {"crop_mode": "squash", "crop_pct": 0.8}, False),
        ("test_resnet", {"crop_mode": "border", "crop_pct": 0.9}, False),
        ("test_resnet", {"crop_pct": 1.15}, False),
        ("test_resnet", {"input_size": (3, 64, 96)}, True),
        ("dinov2", {}, True),
        ("vit", {}, True),
        ("deit", {}, False),
        ("mobilevit", {}, False),
    ],
)
def test_the_metadata_says_how_to_frame_an_image(tmp_path, model, data, has_plain_framing):
    from serve_onnx import images, plainly

    save = families.save_timm if model == "test_resnet" else families.save_hub_images
    colours = np.random.default_rng(0).integers(256, size=(3, 3, 3), dtype=np.uint8)
    paths = [str(tmp_path / f"{number}.png") for number in range(3)]
    photos = [Image.fromarray(colours).resize(size) for size in [(301, 200), (95, 270), (40, 40)]]
    for photo, path in zip(photos, paths, strict=True):
        photo.save(path)
    backbone = save(tmp_path / "model", model, **data)
    fitted = camels_train.fit(
        tmp_path / "run", (paths, [0, 1, 0]), backbone=backbone, **SMALL
    ).model
    about = json.loads(json.dumps(fitted.export_entry().preprocessing))
    ours = np.stack([fitted.network.encoder.frame(photo) for photo in photos]).astype(int)
    # transformers' processors on Pillow and on torchvision round differently in each of two passes.
    assert np.abs(images(paths, about)["images"] - ours).max() <= 2 * (model != "test_resnet")
    assert ("crop" in about) == has_plain_framing
    if has_plain_framing:
        error = np.abs(np.stack([plainly(photo, about) for photo in photos]) - ours).mean()
        assert error < np.abs(np.diff(ours)).mean()  # that of a shift by one pixel


def test_images_through_a_model_of_transformers(tmp_path):
    photos, run = backbones.write_images(tmp_path / "photos", [0, 1], slice(90)), tmp_path / "run"
    camels_train.fit(
        run, photos, backbone=families.save_hub_images(tmp_path / "m", "dinov2"), **SMALL
    )
    assert_served_alike(run, sorted(map(str, photos.glob("*/*"))), photos)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, "png") for mode in ("1", "L", "LA", "P", "RGBA", "I;16", "RGB;16")),
        *((mode, "tif") for mode in ("L", "RGBA", "CMYK", "I;16", "I", "F")),
        *(("big-endian", "tif"), ("RGB", "jpg"), ("RGBA", "webp"), ("RGBA", "avif")),
    ],
)
def test_the_example_decodes_an_image_as_we_do(tmp_path, mode, suffix):
    from serve_onnx import images

    values = np.random.default_rng(0).integers(4096, size=(6, 10, 4), dtype=np.uint16)
    is_deep = mode in ("I;16", "I", "F")
    image = Image.fromarray(values[..., 0] if is_deep else values.astype(np.uint8))
    paths = []
    for orientation in range(1, 9):
        exif, path = Image.Exif(), tmp_path / f"{orientation}.{suffix}"
        exif[ExifTags.Base.Orientation] = orientation
        if mode == "RGB;16":
            save_deep_colour(values[..., 0], path, exif)
        elif mode == "big-endian":
            save_big_endian_tiff(values[..., 0].astype(np.int16), path, orientation)
        else:
            image.convert(mode).save(path, exif=exif)
        paths.append(str(path))
    about = {"shape": [3, 8, 8], "levels": [0, 4096], "crop": None, "resample": "bicubic"}
    ours, _ = pixels.decode(paths, about["shape"], about["levels"], 60, pixels.Framing(8, 8))
    assert len(np.unique(ours, axis=0)) == 8
    np.testing.assert_array_equal(images(paths, about)["images"], ours)


def test_a_run_in_time_order_keeps_the_scales_of_its_last_stage(tmp_path):
    from serve_onnx import serve

    frame = trips(300).sort_values("start")
    frame["fare"] *= np.repeat([1, 10], 150)
    settings = {"label_column": "fare", "target": "regression", "time_column": "start"}
    model = camels_train.train(frame, out=tmp_path / "run", epochs=1, tasks=2, **settings).model
    frame.to_csv(rows := tmp_path / "rows.csv", index=False)
    served = serve(camels_train.export(tmp_path / "run"), [rows])[1]
    np.testing.assert_allclose(served, model.predict(rows).values, atol=2e-2, rtol=0)
