import io
import os
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from camels_train.config.settings import DataSettings
from camels_train.data import limits, load_dataset, samples
from camels_train.errors import UserError
from support.trainers import group

ROWS = [(i * 1000.5 - 3000, i % 3 / 8, ["10", "2", "7"][i % 3]) for i in range(12)]
CLEAN = "größe,b,label\n" + "".join(f"{a},{b},{label}\n" for a, b, label in ROWS)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def load(path, **settings):
    return load_dataset(group(DataSettings, data=str(path), **settings))


@pytest.fixture
def csv(tmp_path):
    def write(content, **settings):
        path = tmp_path / "data.CSV"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, **settings)

    return write


def values(dataset):
    x = torch.cat([dataset.train.x, dataset.test.x]).double()
    x = x * torch.tensor(dataset.inputs.spread) + torch.tensor(dataset.inputs.centre)
    names = [dataset.class_names[y] for y in torch.cat([dataset.train.y, dataset.test.y])]
    return sorted(
        (round(a, 2), round(b, 3), n) for (a, b), n in zip(x.tolist(), names, strict=True)
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        SEMICOLONS.replace("8005,5", "8.005,5").replace("-3000,0", "-3 000"),
        CLEAN.replace("8005.5", '"8,005.5"'),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
        CLEAN.replace("\n", "\r"),
        "Survey, class, of May\n\n" + SEMICOLONS,
        "label,,\n" + CLEAN,
        "sep=;\n" + SEMICOLONS,
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",", " , ").replace("label", "Label"),
        CLEAN.replace(",7\n", ",7.0\n", 2),
        "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    ],
    ids=range(16),
)
def test_a_messy_csv_reads_like_the_clean_one(csv, content):
    dataset = csv(content)
    assert dataset.class_names == ["2", "7", "10"]
    assert dataset.inputs.columns == ["größe", "b"]
    assert values(dataset) == ROWS
    assert dataset.fingerprint() == csv(CLEAN).fingerprint()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1002.0", ""), "line 6, column 'größe': the value is missing"),
        (CLEAN.replace("1002.0", "inf"), "line 6, column 'größe': 'inf' is not finite"),
        (CLEAN.replace("1002.0", "1e39"), "line 6, column 'größe': '1e39' is not finite"),
        (CLEAN.replace("1002.0", "1_0"), "line 6, column 'größe': '1_0' is not a number"),
        (CLEAN.replace("1002.0", "1,2"), "line 6: 4 cells, where the header has 3"),
        (CLEAN.replace("1002.0", '"1'), "line 6: check its quotes"),
        (CLEAN.replace(",2\n", ",\n", 1), "line 3, column 'label': the label is missing"),
        (CLEAN.replace(",2\n", ",NA\n", 1), "line 3, column 'label': the label is missing"),
        (CLEAN.replace(",2\n", ",2.5\n", 1), "line 3, column 'label': '2.5' is not a whole"),
        (SEMICOLONS.replace("1002,0", "1.5"), "line 6, column 'größe' has a decimal point"),
        ("a;label\n1.250;x\n3;y\n", "line 2, column 'a': the '.' may be a decimal mark"),
        (CLEAN.replace("label", "kind"), "--label-column). Its first row: größe, b, kind"),
        (CLEAN.replace(",b,", ",größe,"), "line 1: 2 columns are named 'größe'"),
        ("a,class,target\n1,2,3\n", "has class and target. Choose one with --label-column"),
        ("1,2,N\n3,4,Y\n5,6,N\n", "has no header row"),
        ("1,2,Y\n3,4,N\n5,6,Y\n", "has no header row"),
        ("a,b,label\n1,1,2,x\n2,3,4,y\n3,5,6,y\n", "line 2: 4 cells"),
        ("a,label\n", "no rows"),
        ("a,label\n1,x\n2,x\n", "the one class 'x'"),
        ("", "is empty"),
        (b"PK\x03\x04\x00\x00\x81\x00", "not a text file"),
    ],
    ids=range(21),
)
def test_a_faulty_csv_is_named_with_its_place(csv, content, message):
    with pytest.raises(UserError, match=r"data\.CSV") as raised:
        csv(content)
    assert message in str(raised.value)


def test_the_flags_settle_what_a_csv_leaves_open(csv):
    text = "who;a;b;kind\n" + "".join(
        f"n{i};{i + 1}.250;0;{'NA' if i else 'EU'}\n" for i in range(3)
    )
    flags = {"label_column": "kind", "ignore_columns": "who"}
    assert values(csv(text, decimal="comma", **flags))[0] == (1250, 0, "EU")
    assert values(csv(text, decimal="point", **flags))[1] == (2.25, 0, "NA")


def test_a_task_column_gives_the_tasks(command):
    lines = [f"{i % 4},{i % 2},{'ab'[i % 2]}{i % 4 // 2},{[10, 9][i % 4 // 2]}" for i in range(40)]
    (command.folder / "d.csv").write_text("\n".join(["u,v,label,Task", *lines]))
    shown = command("train --data d.csv --out shown --epochs 1").output
    assert "8 samples (20% of each class) are held out" in shown
    results = command.train("--data d.csv --epochs 40")
    assert results["task_names"] == ["9", "10"]
    assert results["output_names"] == ["a0", "a1", "b0", "b1"]
    assert results["accuracy_matrix"] == [[1, 0], [1, 1]]
    assert "--tasks is 3, but d.csv gives 2" in command.error("train --data d.csv --tasks 3")
    assert "needs images" in command.error("train --data d.csv --model dla")


@pytest.fixture
def npz(tmp_path):
    def write(**changes):
        x, y = np.array([row[:2] for row in ROWS]), np.array([int(row[2]) for row in ROWS])
        arrays = {"x_train": x, "y_train": y} | changes
        np.savez(tmp_path / "data.npz", **{k: v for k, v in arrays.items() if v is not None})
        return load(tmp_path / "data.npz")

    return write


@pytest.mark.parametrize("kind", [int, float, str, bytes, ">i2"])
def test_an_npz_reads_like_the_same_csv(npz, csv, kind):
    labels = np.array([row[2] for row in ROWS]).astype(kind)[:, None]
    assert npz(y_train=labels).fingerprint() == csv(CLEAN).fingerprint()


def test_an_npz_with_images_tasks_and_a_test_split(npz):
    x, tasks = (
        np.random.default_rng(0).integers(256, size=(12, 6, 5, 3), dtype=np.uint8),
        np.arange(12) // 6,
    )
    dataset = npz(x_train=x, task_train=tasks + 1, x_test=x[:2], y_test=[7, 2], task_test=[2, 1])
    assert dataset.train.x.dtype == torch.uint8
    assert np.array_equal(dataset.train.x.permute(0, 2, 3, 1), x)
    assert (dataset.test.y.tolist(), dataset.test.tasks.tolist()) == ([1, 0], [1, 0])


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(npz, tmp_path):
    with pytest.raises(UserError, match="y_train holds Python objects"):
        npz(y_train=np.array([Planted(tmp_path / "ran")] * 12))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": None}, "needs one array named y_train. It holds: x_train"),
        ({"x_test": np.ones((2, 2))}, "needs one array named y_test"),
        ({"x_test": np.ones((2, 3)), "y_test": [2, 2]}, "x_test has samples of shape (3,)"),
        (
            {"x_test": np.ones((2, 2)), "y_test": [2, 3]},
            "y_test[1]: the training data has no class '3'",
        ),
        ({"x_train": np.where(np.eye(12, 2, -4), np.nan, 0)}, "x_train[4, 0] = nan is not finite"),
        ({"x_train": np.full((12, 2), np.inf, np.float16)}, "x_train[0, 0] = inf is not finite"),
        ({"x_train": np.full((12, 2), "a")}, "x_train must hold real numbers"),
        ({"y_train": np.eye(12)}, "one number or name for each of the 12 samples"),
        ({"y_train": np.full(12, np.nan)}, "y_train[0]: the label is missing"),
    ],
)
def test_a_faulty_npz_is_named_with_its_place(npz, changes, message):
    with pytest.raises(UserError, match=r"data\.npz") as raised:
        npz(**changes)
    assert message in str(raised.value)


def test_an_array_that_claims_a_huge_shape_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10**5)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    with pytest.raises(UserError, match="x_train is damaged"):
        load(tmp_path / "data.npz")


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
    assert "Skipped 2 files" in dataset.notes[0]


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
    assert "9/b.png" in command.error(f"train --data {pictures} --image-cache {cache} --out run")
    assert not (command.folder / "run").exists()


def test_an_image_without_a_class_is_refused(pictures):
    Image.new("L", (4, 4)).save(pictures / "train" / "loose.png")
    with pytest.raises(UserError, match=r"loose\.png has no class"):
        load(pictures)


@pytest.mark.parametrize("limit", ["CSV_BYTES", "CLASSES", "ARRAY_BYTES", "IMAGES", "PIXELS"])
def test_the_limits(monkeypatch, csv, npz, pictures, limit):
    monkeypatch.setattr(limits, limit, 2)
    readers = {"C": lambda: csv(CLEAN), "A": npz}
    with pytest.raises(UserError, match="the limit is 2"):
        readers.get(limit[0], lambda: load(pictures))()


def test_names_that_look_like_numbers_and_tasks_in_natural_order(csv):
    rows = [f"{i},{i},{i},{name},t{9 + i % 2}" for i in range(4) for name in ("1E2", "100", "AB")]
    dataset = csv("\n".join(["index,400,500,label,task", *rows]))
    assert dataset.inputs.columns == ["400", "500"]
    assert (dataset.class_names, dataset.task_names) == (["100", "1E2", "AB"], ["t9", "t10"])
    with pytest.raises(UserError, match="no column named 'typo'"):
        csv(CLEAN, ignore_columns="typo")


def test_images_in_mixed_units_are_refused(npz):
    x = np.full((12, 4, 4), 200, np.uint8)
    with pytest.raises(UserError, match=r"x_test\[0, 0, 0\] = 200 is far beyond"):
        npz(x_train=x / 255, x_test=x, y_test=[2] * 12)
    with pytest.raises(UserError, match="not a whole number from 0 to 255"):
        npz(x_train=x, x_test=x / 255, y_test=[2] * 12)
