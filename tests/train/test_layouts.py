"""Data sets are read as they are published, and what is ambiguous in them is named."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch

import camels_train
from camels_train import pixels
from camels_train.data import InputFormat, Prior, load_query
from camels_train.errors import UserError
from support.fitted_runs import SMALL
from support.published import (
    LABELS,
    ROWS,
    TEXTS,
    class_label,
    file_of,
    picture,
    read,
    rows_of,
    save_parquet,
    settings_for,
    write,
)

RECORDS = [{"text": text, "label": label} for text, label in ROWS]
TSV = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)
NUMBERS = [["food", "pets"].index(label) for label in LABELS]
NAMED = {"label": class_label(["food", "pets"])}
COLOURS = ["red", "blue"] * 3


def query(data, inputs, classes=("food", "pets"), **flags):
    return load_query(data, settings_for(data, **flags)[1], inputs, classes)


def for_scoring(data, inputs, classes):
    return read(data, Prior(inputs, classes, is_resumed=True, for_scoring=True))[0].train


def colours_of(source, inputs):
    means = source.train.reader(inputs)(torch.arange(source.train.count)).float().mean(dim=(2, 3))
    return [["red", "green", "blue"][channel] for channel in means.argmax(dim=1)]


FILES = {
    "a.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": pd.DataFrame(RECORDS).to_json(),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "array.txt": json.dumps(RECORDS),
    "a.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "a.train": "".join(f"__label__{label} {text}\r\n" for text, label in ROWS),
    "last.txt": "".join(f"{text}\t__label__{label}\n" for text, label in ROWS),
    "commas.txt": "".join(f"__label__{label} , {text}\n" for text, label in ROWS),
    "table.txt": TSV,
    "titled.txt": "Export of Monday\n\n" + TSV,
    "table.dat": TSV,
    "table": TSV.replace("\t", ";"),
    "table.bin": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_fit_evaluate_and_predict_read_a_file_alike(tmp_path, name):
    path = write(tmp_path / name, FILES[name])
    source, inputs = read(path)
    assert rows_of(source.train) == ROWS
    assert rows_of(for_scoring(path, inputs, ["food", "pets"])) == ROWS
    found = query(path, inputs)
    assert (found.texts, found.labels) == (TEXTS, LABELS)


@pytest.mark.parametrize("has_header", [True, False])
def test_a_txt_of_plain_lines_keeps_its_commas_and_its_first_line(tmp_path, has_header):
    table = write(tmp_path / "table.txt", TSV if has_header else TSV.partition("\n")[2])
    inputs = read(table, no_header=not has_header)[1]
    lines = ["well, my dog", "yes, a cat", '"no, soup']
    assert query(write(tmp_path / "lines.txt", "\n".join(lines)), inputs).texts == lines
    assert query(table, inputs).texts == TEXTS


@pytest.mark.parametrize("suffix", [".txt", ""])
def test_a_folder_of_texts_for_each_class(tmp_path, suffix):
    for number, (text, label) in enumerate(ROWS):
        split = "test" if number % 6 == 0 else "train"
        write(tmp_path / split / label / f"{number:02}{suffix}", text + "\n")
    write(tmp_path / "train" / "unsup" / "0.txt", "without a label")
    write(tmp_path / "train" / "pets" / "z.txt", "größer\r\nals".encode("cp1252"))
    write(tmp_path / "README.txt", "about")
    source, inputs = read(tmp_path)
    assert sorted(rows_of(source.train) + rows_of(source.test)) == sorted(
        [*ROWS, ("größer\nals", "pets")]
    )
    assert sorted(query(tmp_path, inputs).texts) == sorted(TEXTS[::6])


@pytest.mark.parametrize(
    "name",
    [
        "data/{split}-0000{n}-of-00002.parquet",
        "{split}/000{n}.parquet",
        "train_eval-{split}-{n}.parquet",
    ],
)
def test_shards_with_their_splits_and_their_own_numbering(tmp_path, name):
    def save(split, n, rows, numbers, names):
        columns = {"text": TEXTS[rows], "label": numbers, "idx": range(len(numbers))}
        save_parquet(tmp_path / name.format(split=split, n=n), columns, label=class_label(names))

    save("train", 0, slice(12), [0] * 11 + [-1], ["pets", "food"])
    save("train", 1, slice(12, 22), [0] * 10, ["food", "pets"])
    save("validation", 0, slice(22, 24), [1, 1], ["pets", "food"])
    save("test", 0, slice(3), [-1] * 3, ["pets", "food"])
    write(tmp_path / "assets" / "logo.png", file_of(picture("red")))
    write(tmp_path / "loader.py", "raise SystemExit")
    source, inputs = read(tmp_path)
    assert rows_of(source.train) == ROWS[:11] + ROWS[12:22]
    assert rows_of(source.test) == rows_of(for_scoring(tmp_path, inputs, ["food"])) == ROWS[22:]
    assert query(tmp_path, inputs).texts == TEXTS[:3]


def test_partitions_are_a_column_and_several_data_sets_are_refused(tmp_path):
    pd.DataFrame(RECORDS).to_parquet(tmp_path / "one", partition_cols=["label"])
    assert sorted(rows_of(read(tmp_path / "one")[0].train)) == sorted(ROWS)
    for name in ("cola", "sst2"):
        save_parquet(tmp_path / "glue" / name / "train-0.parquet", {"text": TEXTS, "label": LABELS})
    with pytest.raises(UserError, match=r"has cola/train\*.parquet and sst2/train\*"):
        read(tmp_path / "glue")


@pytest.mark.parametrize("names", [("data", "test"), ("train", "train_small")])
def test_a_folder_in_which_it_is_unclear_what_to_learn(tmp_path, names):
    for name in names:
        save_parquet(tmp_path / f"{name}.parquet", {"text": TEXTS, "label": LABELS})
    with pytest.raises(UserError, match="that is to be learned"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["data/{}.jsonl", "{}/en.json", "cooking.{}"])
def test_tables_at_any_depth_and_a_test_split_of_minus_ones(tmp_path, name):
    for split, labels in [("train", NUMBERS), ("test", [-1] * 24), ("dev", NUMBERS[::-1])]:
        frame = pd.DataFrame({"text": TEXTS, "label": labels})
        write(tmp_path / name.format(split), frame.to_json(orient="records", lines=True))
    write(tmp_path / "README.md", "about")
    assert read(tmp_path)[0].test.y.of_each_sample() == list(map(str, NUMBERS[::-1]))


def test_json_may_lack_a_key_that_was_empty_and_annotations_are_no_inputs(tmp_path):
    first = [r | {"slots": {"n": 2 * n}} if n % 3 == 0 else r for n, r in enumerate(RECORDS)]
    first = [r | {"size": n / 7} if n % 2 else r for n, r in enumerate(first)]
    inputs = read(write(tmp_path / "a.json", json.dumps(first)))[1]
    assert inputs.columns == ["text", "size"]
    assert query(write(tmp_path / "b.json", json.dumps(RECORDS)), inputs).labels == LABELS
    with pytest.raises(UserError, match="lacks the column 'text'"):
        query(write(tmp_path / "c.json", '[{"size": 1}]'), inputs)


def test_without_a_header_a_last_text_leaves_the_label_to_the_user(tmp_path):
    path = write(tmp_path / "a.tsv", "".join(f"s{len(t) % 3}\t{y}\t{t}\n" for t, y in ROWS))
    with pytest.raises(UserError, match="--label-column, one of: 1, 2"):
        read(path, no_header=True)


def test_a_folder_with_a_table_for_each_split_of_which_one_has_no_labels(tmp_path):
    write(tmp_path / "train.tsv", TSV)
    write(tmp_path / "test.tsv", "text\tcity\nmy dog\tOslo\nmy cat\tOslo\n")
    with pytest.warns(UserWarning, match=r"test.tsv: .*not scored. --test-data"):
        source, inputs = read(tmp_path)
    assert (rows_of(source.train), source.test) == (ROWS, None)
    with pytest.raises(UserError, match=r"test\.tsv"):  # and not the training rows' score
        for_scoring(tmp_path, inputs, ["food", "pets"])


@pytest.mark.integrations
@pytest.mark.datasets
def test_objects_of_datasets_and_the_folders_that_it_saves(tmp_path):
    import datasets

    whole = datasets.Dataset.from_dict({"text": TEXTS, "kind": NUMBERS})
    whole = whole.cast_column("kind", datasets.ClassLabel(names=["food", "pets"]))
    splits = datasets.DatasetDict(train=whole.select(range(23, 3, -1)), test=whole.select(range(4)))
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "a cache of map"})
    before = sorted(tmp_path.rglob("*"))
    for data in (splits, splits.with_format("torch"), tmp_path / "saved"):
        source, inputs = read(data)
        assert (rows_of(source.train), rows_of(source.test)) == (ROWS[:3:-1], ROWS[:4])
        assert query(data, inputs).labels == LABELS[:4]
    for data in (splits["test"], splits["test"].to_iterable_dataset(), tmp_path / "saved" / "test"):
        assert rows_of(read(data)[0].train) == ROWS[:4]
    assert read((whole["text"], whole["kind"]))[0].train.texts == TEXTS
    assert sorted(tmp_path.rglob("*")) == before


def trees(path, names, offset):
    columns = {
        "x": np.arange(40) // 20 + offset + np.arange(40) / 400,
        "label": np.arange(40) // 20,
    }
    return save_parquet(path, columns, **({"label": class_label(names)} if names else {}))


def test_class_numbers_stand_for_their_names_in_each_stage(tmp_path):
    camels_train.fit(tmp_path / "run", trees(tmp_path / "a.parquet", ["ash", "N/A"], 0), **SMALL)
    second = trees(tmp_path / "b.parquet", ["None", "elm"], 0.01)
    assert camels_train.learn(tmp_path / "run", second)["new_classes"] == ["None", "elm"]
    with pytest.raises(UserError, match=r"bare numbers.*--number-columns label"):
        camels_train.learn(tmp_path / "run", trees(tmp_path / "c.parquet", None, 0.02))
    found = camels_train.evaluate(tmp_path / "run", second)["classes"]
    assert {each["name"]: each["rows"] for each in found} == {
        "N/A": 0,
        "ash": 0,
        "None": 20,
        "elm": 20,
    }


def test_a_model_of_bare_numbers_is_scored_by_them_and_asks_before_it_learns(tmp_path):
    run, named = tmp_path / "run", trees(tmp_path / "b.parquet", ["ash", "elm"], 0.01)
    camels_train.fit(run, trees(tmp_path / "a.parquet", None, 0), **SMALL)
    assert camels_train.evaluate(run, named)["scores"] == [1]
    with pytest.raises(UserError, match=r"0 as 'ash'.*--number-columns label"):
        camels_train.learn(run, named)
    assert camels_train.learn(run, named, number_columns="label").model.classes == ["0", "1"]


def test_a_class_number_without_a_name_is_refused(tmp_path):
    with pytest.raises(UserError, match="has the class 1, and names only 1"):
        read(trees(tmp_path / "a.parquet", ["ash"], 0))


def photos(folder, name="{n}.png"):
    names = [name.format(n=n, half=n // 3) for n in range(6)]
    for number, (each, colour) in enumerate(zip(names, COLOURS, strict=True)):
        write(folder / each, file_of(picture(colour, number)))
    return names


@pytest.mark.parametrize("form", ["struct", "bytes", "paths", "windows", "root", "metadata", "PIL"])
def test_a_table_of_images_is_learned_as_images(tmp_path, form):
    names, flags = photos(tmp_path / "set", "upload{half}/{n}.png"), {}
    files = [(tmp_path / "set" / name).read_bytes() for name in names]
    if form in ("struct", "bytes"):
        cells = (
            [{"bytes": each, "path": "../x.png"} for each in files] if form == "struct" else files
        )
        data = save_parquet(tmp_path / "a.parquet", {"img": cells, "label": COLOURS})
    elif form == "PIL":
        data = pd.DataFrame({"img": [picture(colour) for colour in COLOURS], "label": COLOURS})
    else:
        names = [name.replace("/", "\\") for name in names] if form == "windows" else names
        data = tmp_path / {"root": "a.csv", "metadata": "set/metadata.csv"}.get(form, "set/a.csv")
        pd.DataFrame({"file_name": names, "label": COLOURS}).to_csv(data, index=False)
        data = data.parent if form == "metadata" else data
        flags = {"image_root": str(tmp_path / "set")} if form == "root" else {}
    source, inputs = read(data, **flags)
    assert inputs.takes_images
    assert colours_of(source, inputs) == source.train.y.of_each_sample() == COLOURS
    assert query(data, inputs, ["red", "blue"], **flags).labels == COLOURS


@pytest.mark.parametrize("is_shared", [True, False])
def test_metadata_keeps_the_splits_apart(tmp_path, is_shared):
    lines = []
    for split in ("train", "test"):
        names = photos(tmp_path / split)[: 4 if split == "train" else 6]
        rows = [f"{name},{colour}" for name, colour in zip(names, COLOURS, strict=False)]
        lines += [f"{split}/{row}" for row in rows]
        if not is_shared:
            write(tmp_path / split / "metadata.csv", "\n".join(["file_name,label", *rows]))
    if is_shared:
        write(tmp_path / "metadata.csv", "\n".join(["file_name,label", *lines]))
    source = read(tmp_path)[0]
    assert (source.train.count, source.test.count) == (4, 6)
    assert any("2 images that it does not list" in note for note in source.notes)


def test_a_folder_named_images_is_no_class_beside_a_table(tmp_path):
    frame = pd.DataFrame({"path": photos(tmp_path, "images/{n}.png"), "label": COLOURS})
    frame.to_csv(tmp_path / "labels.csv")
    assert colours_of(*read(tmp_path)) == read(tmp_path)[0].train.y.of_each_sample()


def test_metadata_without_a_label_beside_class_folders_is_a_choice(tmp_path):
    frame = pd.DataFrame({"file_name": photos(tmp_path, "c{half}/{n}.png"), "colour": COLOURS})
    frame.to_csv(tmp_path / "metadata.csv", index=False)
    with pytest.raises(UserError, match="--label-column folder for those, or one of"):
        read(tmp_path)
    assert read(tmp_path, label_column="folder")[0].train.y.names == ["c0", "c1"]
    assert read(tmp_path, label_column="colour")[0].train.y.names == ["red", "blue"]
    assert for_scoring(tmp_path, InputFormat.of_images(8, 8), ["c0"]).y.names == ["c0", "c1"]


@pytest.mark.parametrize("way", ["up", "absolute", "link", "struct", "prefix", "frame"])
def test_a_path_outside_the_tables_folder_is_read_only_if_its_folder_is_named(
    tmp_path, monkeypatch, way
):
    names, private = photos(tmp_path / "set"), tmp_path / "set-private"
    secret = write(private / "x.png", file_of(picture("red")))
    (tmp_path / "set" / "link.png").symlink_to(secret)
    outside = {"up": "../set-private/x.png", "link": "link.png", "prefix": "./../set-private/x.png"}
    names[0] = outside.get(way, str(secret))
    cells = [{"bytes": None, "path": name} for name in names] if way == "struct" else names
    data = save_parquet(tmp_path / "set" / "a.parquet", {"image": cells, "label": COLOURS})
    if way == "frame":
        data = pd.DataFrame({"image": [str(secret)] * 6, "label": COLOURS})
    with monkeypatch.context() as patch:
        patch.setattr(pixels, "_as_file", None)  # so that opening any image fails the test
        for call in (read, lambda data: query(data, InputFormat.of_images(8, 8))):
            with pytest.raises(UserError, match=r"and is not read.*--image-root"):
                call(data)
    assert colours_of(*read(data, image_root=str(private)))[0] == "red"


def test_names_of_files_that_are_not_there_leave_a_table_as_it_is(tmp_path):
    frame = pd.DataFrame({"file": [f"{n}.jpg" for n in range(30)], "x": np.linspace(0, 1, 30)})
    assert read(frame.assign(label=["a", "b"] * 15))[1].columns == ["x"]
    frame.assign(label=["a", "b"] * 15).drop(columns="x").to_csv(tmp_path / "a.csv")
    with pytest.raises(UserError, match=r"'0.jpg' is no file \(30 such cells\).*--image-root"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("suffix", [".png", ".txt"])
@pytest.mark.parametrize(
    "names", [("train", "validation"), ("seg_train", "seg_dev"), ("Training",)]
)
def test_a_splits_name_is_a_class_only_if_the_user_says_so(tmp_path, names, suffix):
    for name in names:
        write(tmp_path / name / f"0{suffix}", file_of(picture("red")) if suffix == ".png" else "hi")
    with pytest.raises(UserError, match=r"a split's name.*--target classes"):
        read(tmp_path)
    assert sorted(read(tmp_path, target="classes")[0].train.y.names) == sorted(names)


def test_a_train_may_be_a_class_and_a_column_of_splits_is_no_label(tmp_path):
    photos(tmp_path / "train"), photos(tmp_path / "truck")
    assert read(tmp_path)[0].train.y.names == ["train", "truck"]
    with pytest.raises(UserError, match="--label-column"):
        read(pd.DataFrame({"text": TEXTS, "split": ["train", "test"] * 12}))


@pytest.mark.parametrize("inner", ["", "images"])
def test_a_validation_folder_without_labels_is_not_scored(tmp_path, inner):
    photos(tmp_path / "train", "c{half}/{n}.png"), photos(tmp_path / "val" / inner)
    with pytest.warns(UserWarning, match=r"val.*not scored. --test-data"):
        source, inputs = read(tmp_path)
    assert source.test is None
    with pytest.raises(UserError, match="val"):
        for_scoring(tmp_path, inputs, ["c0", "c1"])


@pytest.mark.parametrize("labels", [[f"id-{n}" for n in range(24)], range(100, 2500, 100)])
def test_a_label_column_in_which_no_value_repeats(labels):
    frame = pd.DataFrame({"text": TEXTS, "label": labels})
    with pytest.raises(UserError, match=r"no value repeats.*--target classes.*--target regression"):
        read(frame)
    assert len(read(frame, target="classes")[0].train.y.names) == 24


@pytest.mark.parametrize(
    "texts",
    [
        ['"He barks', "plain", '" The so-called "fresh" bread'],
        ['"Best" dog ever', "plain", 'five feet 5"'],
        ["plain", "other", '"never closed'],
    ],
)
def test_a_tsv_keeps_quotes_that_break_the_rules_of_csv(tmp_path, texts):
    rows = [(text, "pets") for text in texts] + ROWS
    lines = "".join(f"{text}\t{label}\n" for text, label in rows)
    assert rows_of(read(write(tmp_path / "a.tsv", "text\tlabel\n" + lines))[0].train) == rows


def test_a_soundly_quoted_cell_is_the_same_text_beside_a_stray_quote(tmp_path):
    for stray in ("", '"no end\tpets\n'):
        path = write(tmp_path / "a.tsv", TSV + stray + '"a ""good"" dog"\tpets\n')
        assert read(path)[0].train.texts[-1] == 'a "good" dog'
    assert read(path, quotes="literal")[0].train.texts[-1] == '"a ""good"" dog"'


def test_a_tsv_that_quotes_its_cells_and_one_that_can_be_read_in_two_ways(tmp_path):
    rows = [('a "good"\tdog\nand more\nlines', "pets"), *ROWS]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert rows_of(read(tmp_path / "a.tsv")[0].train) == rows
    path = write(tmp_path / "b.tsv", TSV + '"He barks\tpets\nall night"\tpets\n')
    with pytest.raises(UserError, match=r"line 26.*--quotes literal.*--quotes csv"):
        read(path)
    assert [read(path, quotes=way)[0].train.count for way in ("literal", "csv")] == [26, 25]


@pytest.mark.parametrize("row", [0, 5])
@pytest.mark.parametrize("missing", [None, float("nan"), ""])
def test_a_missing_text_is_an_empty_one_in_any_row(tmp_path, row, missing):
    texts, expected = (
        [each if n != row else cell for n, each in enumerate(TEXTS)] for cell in (missing, "")
    )
    frame = pd.DataFrame({"text": texts, "label": LABELS})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.json", orient="records")
    for data in ((texts, LABELS), (frame["text"], LABELS), frame, *tmp_path.iterdir()):
        assert read(data)[0].train.texts == expected


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_none_of_its_data(options):
    whole = file_of(picture("red").resize((64, 48)), "JPEG", **options)
    files = [pixels.Embedded("", whole[: len(whole) - cut]) for cut in (0, 1, 2, 12)]
    images, remarks = pixels.decode(files, (3, 48, 64), None, 10**6, pixels.Framing(48, 64))
    assert remarks[:3] == [None] * 3
    assert (images[1:3] == images[0]).all()
    assert "truncated" in remarks[3]
