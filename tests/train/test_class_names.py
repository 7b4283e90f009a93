"""A class keeps its name in every format, and a later file finds it under another spelling."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

import camels_train
from camels_train.config.settings import DataSettings
from camels_train.data import InMemory, InputFormat, Prior, labels, load_query, load_source
from camels_train.data.source import ForFit
from camels_train.data.targets import Classes
from camels_train.errors import UserError
from support.reading import load
from support.trainers import group

LONG = [2**62 + 1, 2**62 + 2]
LONGER = [10**29 + 1, 10**29 + 2]
SMALL = {"random_features": 64}


def read(data, known=(), **settings):
    """Each row's class, for `camels fit --target classes` or for a model with these classes."""
    prior = Prior(classes=known) if known else Prior(for_fit=ForFit())
    given = None if isinstance(data, Path) else InMemory(data)
    part = load_source(group(DataSettings, data=str(data), **settings), prior, given).train
    target = Classes(list(known)).extended(part)
    return [target.names[number] for number in target.encode(part)]


def save(path, names):
    """Ten rows of each class. The first four classes lie in the corners of a square."""
    rows = [
        f'{k % 2 + n / 300},{(k + 1) // 2 % 2 + k // 4},"{name}"'
        for k, name in enumerate(names)
        for n in range(10)
    ]
    Path(path).write_text("\n".join(["width,height,label", *rows]))
    return Path(path)


@pytest.mark.parametrize(
    ("known", "cells", "expected"),
    [
        ("", "007 7 7.0 12E3 1e+05", "007 7 7 12E3 100000"),
        ("", "1 1,000", "1 1,000"),
        ("", "2.0 2.1 2.10", "2.0 2.1 2.10"),
        ("", "true TRUE False", "true true False"),
        ("007 012", "7 12.0 13", "007 012 13"),
        ("7 1000 a", "007 1e3 a", "7 1000 a"),
        ("7 a", "7,0 a", "7 a"),
        ("007", "007 7", "007 7"),
        ("007", "07 7", "07 7"),
        ("007 07", "7", "7"),
        ("2 2.0 2.1", "2.0", "2.0"),
        ("2.0 2.10 3.4", "2 2.1 3,4", "2.0 2.10 3.4"),
        ("2.5 3.25 2.9 2.1", "2.50 3.25 2.90 2.10", "2.5 3.25 2.9 2.1"),
        ("2.1 3.4", "2.10 3.4", "2.10 3.4"),
        ("2.1 2.9", "2.10", "2.10"),
        ("2.1 2.2", "2.10 2.11", "2.10 2.11"),
        ("2.10 2.20", "2.1 2.20", "2.1 2.20"),
        ("None 1 3+", "None 1", "None 1"),
        ("NA EU", "NA", "NA"),
        ("Mild Severe", "None", "None"),
        ("EU US", "NA", "NA"),
        ("1 3+", "null 1", "null 1"),
        ("", "None NA null nan", "None NA null nan"),
        ("", "None 1 2", "None 1 2"),
        ("", "eng nan", "eng nan"),
        ("nan eng", "nan", "nan"),
        ("True False", "TRUE false", "True False"),
        ("1234567890123456789 5", "1.23457E+18 5", "1234567890123456789 5"),
        ("1234567890123456789 5", "1.2345678901234568e+18", "1234567890123456789"),
        ("1.23457E+18 5", "1234567890123456789", "1.23457E+18"),
        ("1234567890123456789 5", "1234567890123456788", "1234567890123456788"),
    ],
)
def test_a_later_spelling_joins_its_class_and_no_other(tmp_path, known, cells, expected):
    known, cells, expected = known.split(), cells.split(), expected.split()
    assert read(save(tmp_path / "d.csv", cells), known)[::10] == expected
    pair = np.eye(10 * len(cells)), np.repeat(cells, 10)
    np.savez(tmp_path / "d.npz", x=pair[0], y=pair[1])
    assert read(tmp_path / "d.npz", known)[::10] == read(pair, known)[::10] == expected


def test_labels_that_lost_their_digits_or_are_amounts_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"line 2, .* has lost digits, and may be the class"):
        read(save(tmp_path / "d.csv", ["4.61169E+18"]), list(map(str, LONG)))
    with pytest.raises(UserError, match=r"'2\.5' is not a whole number"):
        read(save(tmp_path / "d.csv", ["1", "2.5"]), ["1", "2"])
    with pytest.raises(UserError, match="has no values"):
        read(save(tmp_path / "d.csv", ["?"]), ["cat", "dog"])


@pytest.mark.parametrize(
    ("classes", "mark", "rows", "is_class"),
    [
        ("1 2", "None", 2, False),
        ("1 2", "NA", 10, False),
        ("1 2", "nan", 10, False),
        ("a b", "nan", 2, False),
        ("Phrae Tak", "Nan", 1, True),
    ],
)
def test_marks_of_missing_labels(classes, mark, rows, is_class):
    cells = classes.split() * 10
    frame = pd.DataFrame({"label": cells + [mark] * rows}).assign(size=0.5)
    assert read(frame) == cells + [mark] * rows * is_class


def test_a_nan_among_words_is_no_word():
    with pytest.raises(UserError, match=r"y\[1\]: the label is missing"):
        read((np.eye(20), ["a", np.nan] * 10))


@pytest.mark.parametrize(
    ("cells", "are_classes"),
    [
        ("2.1 2.10 3.4", True),
        ("1.1 1.2 1.10 1.19 1.20", True),
        ("2.1 2.10 2.5 2.50", False),
        ("2.1 2.10 3.05", False),
        ("2.10 3.4", False),
    ],
)
def test_sections_are_told_from_amounts_without_a_flag(tmp_path, cells, are_classes):
    settings = group(DataSettings, data=str(save(tmp_path / "d.csv", cells.split())))
    prior = Prior(for_fit=ForFit(may_be_a_number=True))
    if are_classes:
        assert load_source(settings, prior).train.y.of_each_sample()[::10] == cells.split()
    else:
        with pytest.raises(labels.NotAClass):
            load_source(settings, prior)


def test_images_find_their_classes_in_lists_and_folders(tmp_path):
    inputs, known = InputFormat.of_images(8, 8), ["007", str(LONG[0]), "2.5"]
    paths = [tmp_path / name / "a.png" for name in ("7", "2.50")]
    for path in paths:
        path.parent.mkdir()
        Image.new("RGB", (8, 8)).save(path)
    settings = group(DataSettings, data=str(tmp_path))
    assert load_query(tmp_path, settings, inputs, known).labels == ["2.5", "007"]
    given = InMemory((paths, [2.5, LONG[0]]))
    source = load_source(settings, Prior(inputs, known), given)
    assert Classes(known).encode(source.train).tolist() == [2, 1]


@pytest.mark.parametrize("codes", [LONG, LONGER, [2**63 + 1, 5]])
def test_long_whole_numbers_beside_an_empty_cell(tmp_path, codes):
    sizes, cells, names = [0.5, 1.5, 2.5], [*codes, None], list(map(str, codes))
    rows = [{"size": size, "label": cell} for size, cell in zip(sizes, cells, strict=True)]
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    kind = pyarrow.decimal128(38) if codes is LONGER else pyarrow.uint64()
    table = pyarrow.table({"size": sizes, "label": pyarrow.array(cells, kind)})
    parquet.write_table(table, tmp_path / "d.parquet")
    frame = pd.DataFrame({"size": sizes})
    for data in [
        tmp_path / "d.jsonl",
        tmp_path / "d.parquet",
        frame.assign(label=pd.Series([*codes, np.nan], dtype=object)),
        (frame, [*codes, np.nan]),
        (frame, pd.Series(cells, dtype=object if codes is LONGER else "UInt64")),
        (np.eye(2), codes),
    ]:
        assert read(data) == names


def test_codes_in_typed_files(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"a": 0.5, "label": 2.1}\n{"a": 1.5, "label": 2.10}')
    assert read(tmp_path / "d.jsonl") == ["2.1", "2.10"]
    frame = pd.DataFrame({"a": [0.5, 1.5], "label": [2.1, 7]})
    frame.to_excel(tmp_path / "d.xlsx", index=False)
    narrow = frame.astype("float32")
    for data in (tmp_path / "d.xlsx", narrow, (np.eye(2), narrow["label"].to_numpy())):
        assert read(data, ["2.10", "007"]) == ["2.10", "007"]


@pytest.mark.parametrize("names", [["007", "012"], ["2.1", "2.10"], list(map(str, LONG))])
def test_a_guessed_label_keeps_its_spelling(tmp_path, names):
    rows = [f"where is parcel {n} now,{name}" for n, name in enumerate([*names, ""])]
    (tmp_path / "d.csv").write_text("\n".join(["text,code", *rows]))
    assert read(tmp_path / "d.csv") == names


def test_a_test_file_finds_the_training_files_classes(tmp_path):
    test = save(tmp_path / "test.csv", ["7", "None"])
    dataset = load(save(tmp_path / "d.csv", ["007", "None", "a"]), test_data=str(test))
    assert [dataset.class_names[y] for y in dataset.test.y[::10]] == ["007", "None"]


def test_codes_through_the_commands(command):
    camels_train.fit("run", save("a.csv", ["007", "12"]), target="classes", **SMALL)
    stage = camels_train.learn("run", save("b.csv", ["7", "12.0", "2.1", "2.10"]))
    assert stage.model.classes == ["007", "12", "2.1", "2.10"]
    save("c.csv", ["7,0", "012", "2.1", "2.10"])
    assert "40 labelled inputs: 100.00%" in command("predict run c.csv").stderr
    assert camels_train.evaluate("run", "c.csv")["scores"][-1] == 1


@pytest.mark.parametrize(
    ("known", "cells", "expected"),
    [("", "2.0 2.1 2.10", "2.0 2.1 2.10"), ("", "7.0 7 a", "7 7 a"), ("007 a", "7.0 a", "007 a")],
)
def test_categories_are_spelt_as_classes_are(known, cells, expected):
    assert labels.category_names(cells.split(), known.split()) == expected.split()


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (["1000", "2500"], ["1,000", "2,500"]),
        (["False", "True"], ["0", "1"]),
        (["0", "1"], ["FALSE", "TRUE"]),
    ],
)
def test_separators_and_truth_values_join_the_models_classes(tmp_path, first, later):
    def table(names, start):
        path = tmp_path / f"{start}.csv"
        rows = {"size": [start + n / 99 + 5 * (n % 2) for n in range(40)], "label": names * 20}
        pd.DataFrame(rows).to_csv(path, index=False)
        return path

    camels_train.fit(tmp_path / "run", table(first, 0), random_features=16)
    results = camels_train.learn(tmp_path / "run", table(later, 1))
    assert (results["new_classes"], results["ahead"]["score"]) == ([], 1)
