"""Data that passes through temporary files gives what it gives in memory."""

import contextlib
import gzip
import io
import json
import os
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import camels_train
from camels_train import predictor
from camels_train.data import limits, scratch
from camels_train.data.table import long_frame, text_file
from camels_train.learner.inputs import text
from support import backbones
from support.changed_runs import EMBEDDINGS, LABELS
from support.fitted_runs import SMALL, trips


@contextlib.contextmanager
def streamed(piece=4000):
    """All data counts as large. It fails unless some does pass through a file."""
    with (
        mock.patch.multiple(scratch, MOST_IN_MEMORY=2000, BLOCK_BYTES=20_000),
        mock.patch.object(text_file, "PIECE_BYTES", piece),
        mock.patch.object(predictor, "_ROWS_AT_ONCE", 150),
        mock.patch.object(text, "_MOST_HELD", 20),
        mock.patch.object(scratch, "File", side_effect=scratch.File) as files,
    ):
        yield
    assert files.called


@contextlib.contextmanager
def in_pieces(piece=4000):
    """Likewise, and a table must be read so."""
    extend = long_frame.LongFrame.extend
    spy = mock.patch.object(long_frame.LongFrame, "extend", autospec=True, side_effect=extend)
    with streamed(piece), spy as extended:
        yield
    assert extended.called


def life(run, data, later=None, **settings):
    """All that a user sees of a run."""
    notes = []
    results = camels_train.fit(run, data, on_note=notes.append, **SMALL, **settings)
    if later:
        results = camels_train.learn(run, later, on_note=notes.append)
    counts = {key: results[key] for key in ("rows", "known_rows", "corrected_rows", "new_classes")}
    found = camels_train.load(run).predict(data)
    return notes, counts, found, camels_train.evaluate(run, data)["scores"]


def assert_the_same(first, second):
    assert first[:2] == second[:2]
    for own, theirs in zip(first[2], second[2], strict=True):
        if isinstance(own, list):
            assert own == theirs
        else:
            torch.testing.assert_close(own, theirs, rtol=1e-4, atol=1e-4)
    assert first[3] == pytest.approx(second[3], rel=1e-3)


def awkward(count):
    """A sorted table, whose later rows change what its first ones suggest."""
    frame, number = trips(count), np.arange(count)
    is_late = number > 0.8 * count
    return frame.drop(columns="fare").assign(
        counter=number + 1,
        code=np.where(is_late, "A7", np.where(number % 2, "007", "7")),
        late=np.where(is_late, frame["km"], np.nan),
        remark=np.where(number % 3, 'two "quoted",\nlines', "plain"),
        town=np.where(is_late, "Köln", "Bonn"),
        label=np.where(number % 50 == 7, None, np.where(frame["fare"] > 1040, "01", "1")),
    )


WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "a.zip": lambda frame, path: frame.to_csv(path, index=False),
    "german.csv": lambda frame, path: frame.to_csv(
        path, index=False, sep=";", decimal=",", encoding="cp1252", lineterminator="\r\n"
    ),
    "wide.tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "marked.csv": lambda frame, path: frame.to_csv(path, index=False, encoding="utf-8-sig"),
    "a.jsonl": lambda frame, path: path.write_text(
        "\n".join(row.dropna().to_json(date_format="iso") for _, row in frame.iterrows())
    ),
    "a.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=100),
    "a.arrow": lambda frame, path: frame.to_feather(path, chunksize=50, compression="uncompressed"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_in_pieces_reads_as_a_whole_one(tmp_path, name):
    WRITERS[name](awkward(600), path := tmp_path / name)
    whole = life(tmp_path / "whole", path)
    with in_pieces():
        assert_the_same(life(tmp_path / "pieces", path), whole)
    assert "ids; --number-columns keeps one): counter" in " ".join(whole[0])


def test_numbers_an_overlap_and_corrections_in_pieces(tmp_path):
    frame = trips(900).assign(id=[f"T-{n}" for n in range(900)]).rename(columns={"fare": "label"})
    frame[:600].to_csv(first := tmp_path / "first.csv", index=False)
    frame.loc[500:509, "label"] += 1
    frame[400:].to_csv(later := tmp_path / "later.csv", index=False)
    whole = life(tmp_path / "whole", first, later)
    assert whole[1] == {"rows": 300, "known_rows": 190, "corrected_rows": 10, "new_classes": []}
    with in_pieces():
        assert_the_same(life(tmp_path / "pieces", first, later), whole)
        assert camels_train.forget(tmp_path / "pieces", later)["rows"] == 500


@pytest.mark.parametrize("kind", ["bytes", "range", "partly absent"])
def test_what_parquet_holds_in_its_own_ways(tmp_path, kind):
    frame, shards = trips(400).drop(columns="fare").assign(label=["a", "b"] * 200), 1
    if kind == "bytes":
        frame = frame.assign(id=[b"\xff%d" % n for n in range(400)], label=[b"a", b"b"] * 200)
    elif kind == "range":
        frame = frame.set_axis(pd.RangeIndex(2000, 2800, 2, name="year"))
    else:
        frame, shards = frame.assign(shop=2**60 + np.arange(400) % 3), 2
    (folder := tmp_path / "shards").mkdir()
    frame.to_parquet(folder / "train-1.parquet", row_group_size=50)
    if shards == 2:
        trips(100, seed=1).drop(columns="fare").assign(label="a").to_parquet(
            folder / "train-0.parquet"
        )
    frame[100:].to_parquet(later := tmp_path / "later.parquet")
    settings = {"category_columns": "shop"} if shards == 2 else {}
    whole = life(tmp_path / "whole", folder, later, **settings)
    assert whole[1]["known_rows"] == 300
    assert {"bytes": "ids: 'id'", "range": "year", "partly absent": "shop (3)"}[kind] in str(
        whole[0]
    )
    with in_pieces():
        assert_the_same(life(tmp_path / "pieces", folder, later, **settings), whole)


def test_a_decimal_mark_that_shows_late_and_a_row_of_totals(tmp_path):
    cells = [(n % 7 * 3, "1.500" if n < 1400 else "2,25", "ab"[n % 2]) for n in range(1500)]
    rows = [f"{a};{b};{label}" for a, b, label in cells]
    total = f"{sum(a for a, *_ in cells)};;Total"
    (path := tmp_path / "a.csv").write_text("\n".join(["Report", "a;b;label", *rows, total]))
    whole = life(tmp_path / "whole", path)
    assert "line 1503, which has totals" in " ".join(whole[0])
    with in_pieces(1000):
        assert_the_same(life(tmp_path / "pieces", path), whole)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"1,2,3,a", "line 2902: 4 cells"),
        (b"oops,x,a", "line 2902, column 'a': 'oops' is not a number"),
        (b'1,"open,a', "line 2902: check its quotes"),
    ],
)
def test_a_fault_in_a_later_piece_is_named_by_its_line(tmp_path, row, message):
    rows = [b'%d.5,"x\ny",a' % (n % 40) for n in range(1450)]
    rest = [b"%d.5,z,b" % (n % 40) for n in range(900)]
    (path := tmp_path / "a.csv").write_bytes(b"\n".join([b"a,b,label", *rows, row, *rest]))
    for way in (contextlib.nullcontext(), in_pieces()):
        with way, pytest.raises(ValueError, match=message):
            camels_train.fit(tmp_path / "run", path, **SMALL)
    assert not (tmp_path / "run").exists()


def test_a_second_encoding_and_a_cut_archive_are_errors(tmp_path):
    rows = "a,b,label\n" + "1.5,ä,x\n2.5,ö,y\n" * 900
    (tmp_path / "a.csv").write_bytes(rows.encode() + "3.5,ü,x\n".encode("cp1252"))
    content = gzip.compress(awkward(600).to_csv().encode())
    (tmp_path / "a.csv.gz").write_bytes(content[:-100])
    for name, message in [("a.csv", "not all in utf-8"), ("a.csv.gz", "damaged")]:
        with streamed(), pytest.raises(ValueError, match=message):
            camels_train.fit(tmp_path / "run", tmp_path / name, **SMALL)
    with mock.patch.object(text_file, "PIECE_BYTES", 4000), pytest.raises(ValueError, match="name"):
        camels_train.fit(tmp_path / "run", tmp_path / "a.csv", encoding="bogus")


def test_an_experiment_needs_no_temporary_file(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=EMBEDDINGS[:200], y=LABELS[:200])
    with mock.patch.multiple(scratch, MOST_IN_MEMORY=2000, File=None):
        results = camels_train.train(path, method="sgd", tasks=2, epochs=1)
    assert len(results["task_names"]) == 2


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("width", [128, 20], ids=["embeddings", "columns"])
def test_arrays_on_the_disk(tmp_path, save, order, width):
    x = np.asarray(EMBEDDINGS[:500, :width], order=order)
    save(path := tmp_path / "a.npz", x=x, y=LABELS[:500])
    np.save(tmp_path / "x.npy", x)
    whole = life(tmp_path / "whole", path)
    with streamed():
        assert_the_same(life(tmp_path / "disk", path), whole)
        for each in (tmp_path / "x.npy", x):
            assert camels_train.load(tmp_path / "disk").predict(each).labels == whole[2].labels


def test_a_bad_value_and_a_cut_file_among_large_arrays(tmp_path):
    x = EMBEDDINGS[:500].copy()
    model = camels_train.fit(tmp_path / "run", (x, LABELS[:500]), **SMALL).model
    x[431, 7] = np.inf
    np.save(path := tmp_path / "x.npy", x)
    with streamed():
        with pytest.raises(ValueError, match=r"x\[431, 7\] = inf is not finite"):
            model.predict(path)
        os.truncate(path, path.stat().st_size - 8)
        with pytest.raises(ValueError, match="is damaged"):
            model.predict(path)


def test_the_command_writes_the_same_files(command):
    awkward(600).to_csv("a.csv", index=False)
    command("fit run --data a.csv --random-features 64")
    line = "predict run a.csv --top-k 2 --reject 0.1 --overwrite --embeddings {}.npy"
    whole = command(line.format("whole"))
    with in_pieces():
        parts = command(line.format("parts"))
    assert "Accuracy on the" in whole.stderr
    assert parts.stderr == whole.stderr
    first, second = (pd.read_csv(io.StringIO(each.stdout)) for each in (whole, parts))
    pd.testing.assert_frame_equal(first, second, atol=2e-4)
    np.testing.assert_allclose(np.load("parts.npy"), np.load("whole.npy"), atol=1e-6)


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


@pytest.mark.integrations
@pytest.mark.parametrize("kind", ["text", "joined", "folder", "array", "shard"])
def test_texts_and_images(tmp_path, kind):
    if kind in ("text", "joined"):
        texts, labels = backbones.sentences(["red", "blue", "grey"], 400)
        frame = pd.DataFrame({"text": texts, "label": labels})
        frame = frame.assign(size=np.arange(400) % 9 / 2) if kind == "joined" else frame
        frame.to_csv(path := tmp_path / "a.csv", index=False)
        settings = {"backbone": backbones.save_bert(tmp_path / "bert")}
    else:
        x, y = backbones.digit_images(range(3), slice(500))
        settings = {"backbone": backbones.save_timm(tmp_path / "resnet"), "image_size": 32}
        if kind == "folder":
            path = backbones.write_images(tmp_path / "photos", range(3), slice(500))
        elif kind == "array":
            np.savez(path := tmp_path / "a.npz", x=x, y=y)
        else:
            pd.DataFrame({"image": map(png, x), "label": y}).to_parquet(path := tmp_path / "a.pq")
    whole = life(tmp_path / "whole", path, **settings)
    with streamed() if kind in ("folder", "array") else in_pieces():
        assert_the_same(life(tmp_path / "disk", path, **settings), whole)


def test_the_cells_are_never_all_in_memory(tmp_path):
    x = np.random.default_rng(0).normal(size=(12_000, 400)).astype(np.float32)
    np.savez(path := tmp_path / "a.npz", x=x / np.linalg.norm(x, axis=1)[:, None], y=x[:, 0] > 0)
    camels_train.fit(tmp_path / "first", (x[:50], x[:50, 0] > 0), **SMALL)  # for its imports
    tracemalloc.start()
    try:
        with streamed(), mock.patch("camels_train.learner.stage._ROWS_AT_ONCE", 1024):
            camels_train.fit(tmp_path / "run", path, **SMALL)
        assert tracemalloc.get_traced_memory()[1] < 0.75 * x.nbytes
    finally:
        tracemalloc.stop()


def test_a_full_disk_is_named_and_leaves_the_run_as_it_was(tmp_path):
    camels_train.fit(tmp_path, (EMBEDDINGS[:100], LABELS[:100]), **SMALL)
    full = mock.patch("os.pwrite", side_effect=OSError(28, "No space left on device"))
    with streamed(), full, pytest.raises(ValueError, match=r"No space left.*TMPDIR"):
        camels_train.learn(tmp_path, (EMBEDDINGS[100:], LABELS[100:]))
    assert len(json.loads(Path(tmp_path, "fit.json").read_text())["stages"]) == 1


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_the_limits_of_whole_files_give_way_to_one_of_rows(tmp_path, monkeypatch, name):
    WRITERS[name](awkward(600), path := tmp_path / name)
    monkeypatch.setattr(limits, "CSV_BYTES", 5000)
    monkeypatch.setattr(limits, "CELLS", 5000)
    with in_pieces():
        assert camels_train.fit(tmp_path / "run", path, **SMALL)["rows"] == 588
        for limit, unit in [("COLUMN_BYTES", "in the column"), ("ROWS", "rows")]:
            monkeypatch.setattr(limits, limit, 500)
            with pytest.raises(ValueError, match=f"{unit}.* the limit is 500"):
                camels_train.fit(tmp_path / "other", path, **SMALL)
            monkeypatch.setattr(limits, limit, 2**31)


@given(st.lists(st.integers(0, 299), max_size=40), st.sampled_from([(), (3,), (700, 2)]))
def test_an_array_on_the_disk_indexes_as_one_in_memory(rows, shape):
    generator, rows = np.random.default_rng(0), np.array(rows, int)
    values, order = generator.normal(size=(300, *shape)), generator.permutation(300)
    stored = scratch.DiskArray.empty(values.shape, values.dtype)
    stored[order] = values[order]
    for chosen in (rows, slice(7, 90), slice(None, None, 7), slice(290, 400), slice(5, 5)):
        np.testing.assert_array_equal(stored[chosen], values[chosen])
