import io
import os
import zipfile

import numpy as np
import pytest
import torch

from camels_train.data import limits
from camels_train.errors import UserError
from support.reading import CLEAN, ROWS, load

X, Y = np.array([row[:2] for row in ROWS]), np.array([int(row[2]) for row in ROWS])


@pytest.fixture
def npz(tmp_path):
    def write(**changes):
        arrays = {"x_train": X, "y_train": Y} | changes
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
        ({"x_train": None, "y_train": None, "labels": np.eye(12)}, "needs an array named x."),
        ({"y_train": None}, "needs an array named y_train. It holds: x_train"),
        ({"x_test": np.ones((2, 2))}, "needs an array named y_test"),
        ({"x_test": np.ones((2, 3)), "y_test": [2, 2]}, "x_test has samples of shape (3,)"),
        (
            {"x_test": np.ones((2, 2)), "y_test": [2, 3]},
            "y_test[1]: the training data has no class '3'",
        ),
        ({"x_train": np.where(np.eye(12, 2, -4), np.nan, 0)}, "x_train[4, 0] = nan is not finite"),
        ({"x_train": np.full((12, 2), np.inf, np.float16)}, "x_train[0, 0] = inf is not finite"),
        ({"x_train": np.full((12, 2), "a")}, "x_train must hold real numbers"),
        ({"y_train": np.tri(12)}, "y_train[1] must be one-hot"),
        ({"y_train": Y[1:]}, "one number or name for each of the 12 samples"),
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


def test_images_in_mixed_units_are_refused(npz):
    x = np.full((12, 4, 4), 200, np.uint8)
    with pytest.raises(UserError, match=r"x_test\[0, 0, 0\] = 200 is far beyond"):
        npz(x_train=x / 255, x_test=x, y_test=[2] * 12)
    with pytest.raises(UserError, match="not a whole number from 0 to 255"):
        npz(x_train=x, x_test=x / 255, y_test=[2] * 12)


@pytest.mark.parametrize(
    "names", ["X y", "data target", "train_images train_labels", "trainX trainY", "arr_0 arr_1"]
)
def test_the_usual_names_of_arrays(npz, names):
    arrays = dict(zip(names.split(), (X, Y), strict=True))
    assert npz(x_train=None, y_train=None, **arrays).fingerprint() == npz().fingerprint()


def test_one_hot_labels(npz):
    numbers = np.arange(12) % 3
    assert npz(y_train=np.eye(3)[numbers]).fingerprint() == npz(y_train=numbers).fingerprint()


def test_validation_arrays_or_another_file_are_the_test_data(npz, tmp_path):
    expected = npz(x_test=X[:3], y_test=Y[:3]).fingerprint()
    assert npz(X_val=X[:3], y_val=Y[:3]).fingerprint() == expected
    assert npz(x_val=X[:3], data_test=X[:3]).fingerprint() == npz().fingerprint()
    np.savez(tmp_path / "test.npz", X=X[:3], y=Y[:3])
    npz()
    assert (
        load(tmp_path / "data.npz", test_data=str(tmp_path / "test.npz")).fingerprint() == expected
    )


def test_the_limit(monkeypatch, npz):
    monkeypatch.setattr(limits, "ARRAY_BYTES", 2)
    with pytest.raises(UserError, match="the limit is 2"):
        npz()
