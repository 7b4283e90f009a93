import io
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import camels_train
from camels_train import progress
from camels_train.data import InputFormat, Prior, decoding, images, limits, samples
from camels_train.errors import UserError
from support.pictures import save_big_endian_tiff, save_deep_colour
from support.reading import load, summary


@pytest.fixture
def pictures(tmp_path):
    for name, level in [("10", 200), ("9", 40)]:
        folder = tmp_path / "pictures" / "train" / name
        (folder / "more").mkdir(parents=True)
        Image.new("L", (9, 50), level).save(folder / "a.PNG")
        Image.new("RGBA", (32, 32), (level, level, level, 255)).save(folder / "b.png")
        Image.new("I;16", (4, 4), level * 257).save(folder / "more" / "c.png")
        Image.new("LA", (5, 5), (0, 255 - level)).save(folder / "d.png")
        for stray in ("._a.png", "Thumbs.db", "notes.txt", "../.DS_Store"):
            (folder / stray).write_text("not an image")
    return tmp_path / "pictures"


def test_an_image_folder(pictures):
    dataset = load(pictures)
    assert dataset.class_names == ["9", "10"]
    for part, count in [(dataset.train, 3), (dataset.test, 1)]:
        assert part.y.tolist() == count * [1] + count * [0]
        assert part.x.flatten(1).unique(dim=1).tolist() == count * [[200]] + count * [[40]]
    assert "Skipped 2 files" in summary(dataset)


@pytest.mark.parametrize("flags", ["--scenario permuted", "--scenario rotated --method joint", ""])
def test_lazy_images_give_the_same_run(command, pictures, monkeypatch, flags):
    monkeypatch.setattr(samples, "_VALUES_PER_CHUNK", 2 * 3 * 32 * 32)
    for path in pictures.glob("train/*/[ab].*"):
        Image.effect_noise((12, 12), 60).save(path)
    assert load(pictures, image_cache=0).train.read is not None
    flags += f" --data {pictures} --tasks 2 --epochs 2"
    lazy = command.train(f"{flags} --image-cache 0", "lazy")
    assert lazy["losses"] == command.train(flags)["losses"]


@pytest.mark.parametrize("cache", [0, 100])
def test_a_damaged_image_is_named_before_training(command, pictures, cache):
    path = pictures / "train" / "9" / "b.png"
    path.write_bytes(path.read_bytes()[:60])
    (pictures / "train" / "10" / "a.PNG").write_text("not an image")
    message = command.error(f"train --data {pictures} --image-cache {cache} --out run")
    assert "9/b.png" in message
    assert "10/a.PNG" in message
    assert not (command.folder / "run").exists()


def test_an_image_without_a_class_is_refused(pictures):
    Image.new("L", (4, 4)).save(pictures / "train" / "loose.png")
    with pytest.raises(UserError, match=r"loose\.png has no class"):
        load(pictures)


@pytest.mark.parametrize("limit", ["IMAGES", "PIXELS"])
def test_the_limits(monkeypatch, pictures, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(UserError, match="the limit is 2"):
        load(pictures)


def fill(folder, count, classes=("car", "train")):
    for level, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            Image.new("L", (8, 8), 100 * level + number).save(folder / name / f"{number}.png")


@pytest.mark.parametrize(
    ("splits", "sizes"),
    [
        ({"": 5}, (8, 2)),
        ({"train": 5, "val": 3}, (10, 6)),
        ({"Training": 5, "valid": 3}, (10, 6)),
        ({"seg_train": 5, "seg_test": 3}, (10, 6)),
        ({"train": 5, "old_test": 3}, (8, 2)),
        ({"train": 5, "val": 3, "test": 2}, (10, 4)),
    ],
)
def test_the_layouts(tmp_path, splits, sizes):
    for split, count in splits.items():
        fill(tmp_path / split, count)
    dataset = load(tmp_path)
    assert dataset.class_names == ["car", "train"]
    assert (len(dataset.train), len(dataset.test)) == sizes


def test_a_separate_test_folder(tmp_path):
    fill(tmp_path / "a", 5)
    fill(tmp_path / "b", 3, ["train"])
    dataset = load(tmp_path / "a", test_data=str(tmp_path / "b"))
    assert (len(dataset.train), dataset.test.y.tolist()) == (10, [1, 1, 1])


def test_splits_are_never_taken_for_classes(tmp_path):
    fill(tmp_path, 3, ["train", "test"])
    with pytest.raises(UserError, match="a split's name would be learned as a class"):
        load(tmp_path)


def test_classes_may_be_named_like_splits_and_a_wrapper_is_named(tmp_path):
    fill(tmp_path / "lab", 3, ["blood_test", "urine_test"])
    assert load(tmp_path / "lab").class_names == ["blood_test", "urine_test"]
    with pytest.raises(UserError, match=r"Give that: --data .*lab"):
        load(tmp_path)


RAMP = np.arange(64).reshape(8, 8) // 8 * 32 + 16  # as bytes


def deep_folder(folder, values, suffix):
    for name, own in [("bright", values), ("dim", values / 2)]:
        (folder / name).mkdir(parents=True)
        for number in range(2):
            own = own.astype(values.dtype)
            if suffix == "colour.png":
                save_deep_colour(own, folder / name / f"{number}.png")
            else:
                Image.fromarray(own).save(folder / name / f"{number}.{suffix}")
    return folder


@pytest.mark.parametrize("cache", [0, 1])
@pytest.mark.parametrize(
    ("kind", "factor", "suffix"),
    [
        *((np.uint16, factor, "png") for factor in (1, 16, 256)),
        *((np.uint16, factor, "colour.png") for factor in (16, 256)),
        (np.int32, 2**20, "tif"),
        (np.float32, 1 / 256, "tif"),
    ],
)
def test_deep_images_read_like_the_same_in_bytes(tmp_path, kind, factor, suffix, cache):
    dataset = load(
        deep_folder(tmp_path, (RAMP * factor).astype(kind), suffix), image_size=8, image_cache=cache
    )
    for part in (dataset.train, dataset.test):
        assert np.array_equal(part.x[:, 1], [RAMP, RAMP // 2])


def test_a_hot_pixel_does_not_darken_the_rest(tmp_path):
    values = (RAMP * 16).astype(np.uint16)
    values[0, 0] = 65535
    assert np.array_equal(
        load(deep_folder(tmp_path, values, "png"), image_size=8).train.x[0, 0, 1:], RAMP[1:]
    )


def test_a_small_bright_spot_keeps_its_brightness(tmp_path):
    values = np.zeros((128, 128), np.uint16)
    values[4:8, 4:8] = 60_000
    dataset = load(deep_folder(tmp_path, values, "png"), image_size=128)
    assert dataset.train.x.amax(dim=(1, 2, 3)).tolist() == [234, 117]


def test_later_images_keep_the_runs_levels_and_a_misfit_is_named(command):
    deep_folder(command.folder / "twelve", (RAMP * 16).astype(np.uint16), "png")
    command.train("--data twelve --image-size 8 --epochs 1")
    model = camels_train.load("run")
    expected = model.predict((RAMP // 2).astype(np.uint8)[None, None].repeat(3, 1)).embeddings
    torch.testing.assert_close(model.predict("twelve/dim/0.png").embeddings, expected)
    deep_folder(command.folder / "sixteen", (RAMP * 256).astype(np.uint16), "png")
    with pytest.warns(UserWarning, match="leaves 4 images clipped"):
        model.predict("sixteen")
    released = InputFormat((3, 8, 8), scale=255, as_bytes=True)
    dataset = load("twelve", Prior(released))
    assert np.array_equal(dataset.train.x[0, 0], RAMP // 16)
    assert "leaves 2 images nearly black" in summary(dataset)


def test_processes_decode_what_threads_do_and_report_their_progress(pictures, monkeypatch):
    expected, steps = load(pictures).fingerprint(), []
    monkeypatch.setattr(decoding, "_FILES_FOR_PROCESSES", 1)
    monkeypatch.setattr(decoding, "_BYTES_PER_JOB", 3 * 3 * 32 * 32)
    token = progress.listener.set(lambda *step: steps.append(step))
    try:
        assert load(pictures).fingerprint() == expected
    finally:
        progress.listener.reset(token)
    assert steps[:3] == [("reading images", done, 8) for done in (3, 6, 8)]


PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 10, 4), dtype=np.uint8))
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *[("a.avif", "AVIF"), ("a.jp2", "JPEG2000"), ("a.jfif", "JPEG"), ("a.heic", "JPEG")],
        *[("photo", "PNG"), ("photo", "AVIF"), ("a.jpg_large", "JPEG"), ("1.2.840", "TIFF")],
    ],
)
def test_an_image_is_read_whatever_its_name(tmp_path, name, kind):
    fill(tmp_path, 4)
    Image.new("RGB", (16, 16), (250, 250, 250)).save(tmp_path / "car" / name, kind)
    dataset = load(tmp_path)
    x = torch.cat([dataset.train.x, dataset.test.x])
    assert (len(x), int((x.flatten(1).amin(dim=1) > 245).sum())) == (9, 1)


def saved(kind):
    PHOTO.save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.HEIC", HEIC),
        ("photo", HEIC),
        ("scan", bytes(128) + b"DICM"),
        ("a.svg", b"<svg/>"),
        ("a.nef", saved("TIFF")),
        ("a.avif", saved("AVIF")[:-20]),
        ("cut", saved("PNG")[:60]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_that_cannot_be_read_is_named(tmp_path, name, content):
    fill(tmp_path, 4)
    model = camels_train.train(tmp_path, epochs=1, image_size=8).model
    (tmp_path / "car" / name).write_bytes(content)
    for read in (load, model.predict):
        with pytest.raises(UserError, match=f"car/{name}"):
            read(tmp_path)


def test_each_type_of_file_that_is_skipped_is_named(tmp_path):
    fill(tmp_path, 4)
    PHOTO.save(tmp_path / "car" / ".hidden.png")
    (tmp_path / "car" / "notes").write_text("P1 is the first photo")
    (tmp_path / "car" / "film.mp4").write_bytes(b"\0\0\0\x18ftypisom")
    said = []
    model = camels_train.train(tmp_path, epochs=1, image_size=8, on_note=said.append).model
    names = r"Skipped 3 files.*hidden\.png.*film\.mp4.*notes"
    assert re.search(names, "".join(said))
    with pytest.warns(UserWarning, match=names):
        assert len(model.predict(tmp_path).labels) == 8


# For each EXIF orientation from 1 on, what sets an array upright.
UPRIGHT = [
    lambda x: x,
    np.fliplr,
    lambda x: np.rot90(x, 2),
    np.flipud,
    lambda x: x.swapaxes(0, 1),
    lambda x: np.rot90(x, -1),
    lambda x: np.rot90(x, 2).swapaxes(0, 1),
    np.rot90,
]


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *((mode, "PNG", {}) for mode in ("L", "I;16", "RGB", "RGBA", "P")),
        *(
            (mode, "TIFF", {"compression": compression})
            for mode in ("L", "I;16", "RGB", "RGBA", "P", "F", "CMYK")
            for compression in ("raw", "tiff_lzw")
        ),
        *(("RGB", kind, {}) for kind in ("JPEG", "WEBP", "AVIF")),
    ],
)
def test_every_orientation_is_turned_upright(tmp_path, mode, kind, options):
    image = PHOTO.convert("L" if mode in ("I;16", "F") else "RGB").convert(mode)
    found = []
    for orientation in range(1, 9):
        exif, path = Image.Exif(), tmp_path / str(orientation)
        exif[ExifTags.Base.Orientation] = orientation
        image.save(path, kind, exif=exif, **options)
        inputs = InputFormat.of_images(*((6, 10) if orientation < 5 else (10, 6)))
        with Image.open(path) as opened:
            both = images.query_of([path, opened], replace(inputs, levels=[0, 256])).samples.x
        assert torch.equal(*both)
        found.append(both[0].permute(1, 2, 0).numpy())
    for actual, upright in zip(found, UPRIGHT, strict=True):
        assert np.array_equal(actual, upright(found[0]))


@pytest.mark.parametrize("kind", [np.int16, np.int32, np.float32])
def test_a_compressed_big_endian_tiff_keeps_its_values(tmp_path, kind):
    save_big_endian_tiff((16 * RAMP).astype(kind), path := tmp_path / "a.tif")
    inputs = replace(InputFormat.of_images(8, 8), levels=[0, 4096])
    with Image.open(path) as opened:
        assert (images.query_of([path, opened], inputs).samples.x.numpy() == RAMP).all()
