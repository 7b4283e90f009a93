"""`camels fit` and `camels learn` on tables and embeddings, which need no pretrained encoder."""

import io
import json
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import camels_train
from camels_train.config import fitting
from camels_train.data import InMemory, InputFormat, Prior, load_source
from camels_train.data.inputs import as_pixels
from camels_train.data.source import ForFit
from camels_train.store import files
from support.fitted_runs import NAMES, SMALL, TEST, TRAIN, X, Y, digits, trips

READING = fitting.resolve({})[1]
EMBEDDINGS = (X - 5) @ np.random.default_rng(0).normal(size=(64, 128))


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path: path.read_bytes() for path in found}


@pytest.fixture
def run(tmp_path):
    camels_train.fit(tmp_path / "run", digits(range(4)), **SMALL)
    return tmp_path / "run"


def test_the_three_commands_need_no_other_flag(command):
    table = digits(range(6)).rename(columns={"label": "digit"})
    table[table["digit"].isin(NAMES[:4])].to_csv("old.csv", index=False)
    table[~table["digit"].isin(NAMES[:4])].iloc[:, ::-1].to_csv("new.csv", index=False)
    digits(range(6), TEST).drop(columns="label").to_csv("today.csv", index=False)
    assert "Label: 'digit'" in command("fit run --data old.csv --random-features 128").stderr
    (command.folder / "old.csv").unlink()
    said = command("learn run --data new.csv").stdout
    assert "New classes: five, four." in said
    assert "what happened is not known" in said
    labels = pd.read_csv(io.StringIO(command("predict run today.csv").stdout))["label"]
    assert np.mean(labels.str.lstrip("'").to_numpy() == digits(range(6), TEST)["label"]) > 0.88


@pytest.mark.parametrize(
    "order", [[[0, 1, 2], [3], [4, 5, 6, 7, 8, 9]], [[9], [*range(1, 9)], [0]]]
)
def test_stages_of_embeddings_equal_all_at_once(tmp_path, order):
    x, y = EMBEDDINGS[TRAIN], Y[TRAIN]
    whole = camels_train.fit(tmp_path / "whole", (x, y), **SMALL)
    for number, classes in enumerate(order):
        np.savez(
            tmp_path / "stage.npz", embeddings=x[np.isin(y, classes)], y=y[np.isin(y, classes)]
        )
        step, settings = (camels_train.learn, {}) if number else (camels_train.fit, SMALL)
        staged = step(tmp_path / "staged", tmp_path / "stage.npz", **settings)
    assert staged["regularization"] == pytest.approx(whole["regularization"], rel=1e-3)
    labels = camels_train.load(tmp_path / "staged").predict(EMBEDDINGS[TEST]).labels
    assert labels == whole.model.predict(EMBEDDINGS[TEST]).labels
    assert np.mean(np.array(labels, int) == Y[TEST]) > 0.9


@pytest.mark.parametrize("x", [X, EMBEDDINGS], ids=["columns", "embeddings"])
def test_five_rows_or_one_class_do_not_harm_the_rest(tmp_path, x):
    def of(classes, rows=TRAIN, most=None):
        return tuple(part[rows][np.isin(Y[rows], classes)][:most] for part in (x, Y))

    test = of(range(6), TEST)
    before = camels_train.fit(tmp_path, of(range(6)), test=test, **SMALL)["test"]["score"]
    for stage in [of([0], most=5), of([6], most=5), of([7], most=1), of([3], slice(600))]:
        results = camels_train.learn(tmp_path, stage, test=test)
        assert results["earlier"]["after"] > before - 0.015
    assert results["earlier"]["after"] == np.mean(
        np.array(results.model.predict(test[0]).labels, int) == test[1]
    )


def test_what_is_stored_grows_by_a_fingerprint_for_each_row(tmp_path):
    # With noise the penalty is high, so that both runs store their sums in 32 bits.
    x = EMBEDDINGS + 100 * np.random.default_rng(0).normal(size=EMBEDDINGS.shape)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    for name, count in [("few", 32), ("many", 1200)]:
        camels_train.fit(tmp_path / name, (x[:count], Y[:count]), **SMALL)
    few, many = (
        [path.stat().st_size for path in sorted((tmp_path / name).rglob("*.pt"))]
        for name in ("few", "many")
    )
    assert many[:2] == few[:2]
    assert many[2] - few[2] == pytest.approx(15 * (1200 - 32), abs=256)  # of the file's alignment
    for rows in (slice(32, 100), slice(100, None)):
        camels_train.learn(tmp_path / "few", (x[rows], Y[rows]))
    features, *stored = sorted(path.stem for path in (tmp_path / "few").rglob("*.pt"))
    assert features.startswith("features-")
    assert stored == ["stage-1", "stage-2", "stage-3", "sums-2", "sums-3"]


def test_fractions_are_learned_as_a_number_and_new_categories_count(tmp_path):
    notes, later = [], trips(300, ("Bern",), 1).assign(fare=lambda f: f["fare"] + 50)
    first = camels_train.fit(
        tmp_path, trips(600), label_column="fare", on_note=notes.append, **SMALL
    )
    assert "so a number is learned" in " ".join(notes)
    assert first["held_out"]["score"] < 2
    expected = np.abs(
        first.model.predict(later.assign(city=None)).values.numpy() - later["fare"]
    ).mean()
    second = camels_train.learn(tmp_path, later)
    assert second["ahead"] == {"rows": 300, "score": pytest.approx(expected, rel=0.3)}
    assert second["held_out"]["score"] < 3


def test_data_that_was_learned_is_not_counted_twice(run):
    camels_train.learn(run, digits([4]))
    with pytest.raises(ValueError, match="Stage 1 has learned this data already"):
        camels_train.learn(run, digits(range(4)))


@pytest.mark.parametrize("failing", range(3))
@pytest.mark.parametrize("is_overwriting", [False, True])
def test_a_failed_write_leaves_the_run_as_it_was(run, failing, is_overwriting):
    def step():
        if is_overwriting:
            return camels_train.fit(run, digits([4, 5]), overwrite=True, **SMALL)
        return camels_train.learn(run, digits([4, 5]))

    before, outcomes = contents(run), [*[None] * failing, OSError(28, "No space left on device")]
    with (
        mock.patch.object(files.os, "fsync", side_effect=outcomes),
        mock.patch.object(files, "_sync_folder"),  # so that `failing` counts files alone
        pytest.raises(ValueError, match="No space"),
    ):
        step()
    assert before.items() <= contents(run).items()
    assert len(camels_train.load(run).classes) == 4
    assert len(step().model.classes) == (2 if is_overwriting else 6)
    assert len(list(run.glob("model-*"))) == 1


def test_folders_that_hold_other_things_are_left_alone(command, run):
    digits([0, 1]).to_csv("a.csv", index=False)
    command.train("--data a.csv --epochs 1", out="trained")
    (command.folder / "mine").mkdir()
    (command.folder / "mine" / "fit.json").write_text("{}")
    before = contents(command.folder)
    assert "already holds a run" in command.error("fit run --data a.csv")
    assert "run of `camels fit`" in command.error("train --out run --overwrite")
    assert "run of `camels fit`" in command.error("train --out run --seeds 2")
    assert "run of `camels train`" in command.error("fit trained --data a.csv --overwrite")
    assert "not written by camels" in command.error("fit mine --data a.csv --overwrite")
    assert contents(command.folder) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit new", "with --data"),
        ("fit new --data gone.csv", "gone.csv does not exist"),
        ("fit new --data mnist", "a data set of `camels train`"),
        ("fit new --data a.csv --adapt", "--adapt is for images and text"),
        ("fit new --data a.csv --backbone resnet18", "--backbone is for images and text"),
        ("fit new --data a.csv --text-column body", "no column named so"),
        ("fit new --data a.csv --random-features 0", "at least 2"),
        ("learn run --data a.csv --validation 0.2", "takes no --validation"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(command, run, line, message):
    digits([0, 1]).to_csv("a.csv", index=False)
    assert message in command.error(line)
    assert not (command.folder / "new").exists()


def test_a_missing_extra_is_named(tmp_path):
    with (
        mock.patch("importlib.util.find_spec", return_value=None),
        pytest.raises(ValueError, match=r"\[pretrained\]"),
    ):
        camels_train.fit(tmp_path, (["good", "bad"], ["yes", "no"]))


def test_damage_and_files_of_another_run_are_named(run, tmp_path):
    camels_train.fit(tmp_path / "other", digits([0, 1]), **SMALL)
    shutil.copy(tmp_path / "other" / "model-1" / "sums-1.pt", run / "model-1")
    with pytest.raises(ValueError, match=r"sums-1\.pt does not belong"):
        camels_train.learn(run, digits([5]))
    manifest = json.loads((run / "fit.json").read_text())
    for change, message in [({"format_version": 3}, "Upgrade"), ({"files": ".."}, "is damaged")]:
        (run / "fit.json").write_text(json.dumps(manifest | change))
        with pytest.raises(ValueError, match=message):
            camels_train.load(run)


def test_the_callers_random_state_stays_and_progress_is_reported(tmp_path):
    state, shares = torch.get_rng_state(), []
    camels_train.fit(tmp_path, digits([0, 1]), on_progress=lambda p: shares.append(p.done), **SMALL)
    camels_train.load(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert shares[-1] == 1


@pytest.mark.parametrize(
    ("columns", "text", "label"),
    [
        (["text", "kind"], "text", "kind"),
        (["stars", "body"], "body", "stars"),
        (["text", "id", "label"], "text", "label"),
        (["source", "stars", "label"], None, "label"),
    ],
)
@pytest.mark.parametrize("rows", [2, 90])
def test_which_column_is_the_text(columns, text, label, rows):
    sentences = [f"where is my card number {row % 30}" for row in range(rows)]
    cells = {"text": sentences, "body": sentences, "stars": np.arange(rows) % 2}
    frame = pd.DataFrame({name: cells.get(name, ["a", "b"] * (rows // 2)) for name in columns})
    source = load_source(READING, Prior(for_fit=ForFit()), InMemory(frame, None, False))
    assert (source.train.texts, source.label) == (text and sentences, label)


def test_a_later_table_may_name_its_text_and_label_otherwise():
    first = pd.DataFrame({"utterance": ["hi", "bye"], "intent": ["a", "b"]})
    source = load_source(READING, Prior(for_fit=ForFit()), InMemory(first, None, False))
    prior = Prior(source.fit(torch.arange(2))[0], ["a", "b"])
    for later in [([" cafe\u0301"], ["c"]), pd.DataFrame({"kind": ["c"], "message": ["café"]})]:
        part = load_source(READING, prior, InMemory(later)).train
        assert (part.texts, part.y.names) == (["café"], ["c"])
    with pytest.raises(ValueError, match="one pair"):
        load_source(READING, prior, InMemory([("hi there", "a"), ("bye now", "b")]))


def test_a_datasets_class_names_keep_stages_apart(tmp_path):
    def numbered_from_0(classes):
        chosen = np.isin(Y, classes)
        data = torch.utils.data.TensorDataset(
            torch.tensor(X[chosen]), torch.tensor(Y[chosen] - classes[0])
        )
        data.classes = NAMES[classes].tolist()
        return torch.utils.data.Subset(data, range(40))

    camels_train.fit(tmp_path, numbered_from_0([0, 1]), **SMALL)
    assert camels_train.learn(tmp_path, numbered_from_0([4, 5]))["new_classes"] == ["five", "four"]


def test_pixels_may_run_to_1_or_to_255_and_normalised_ones_are_refused():
    pixels = np.arange(0, 256, 5, dtype=np.uint8)[4:].reshape(1, 3, 4, 4)
    for x in (pixels / 255, pixels.astype(float), pixels.astype(int), pixels.transpose(0, 2, 3, 1)):
        np.testing.assert_array_equal(as_pixels(x, "x"), pixels)
    for x in ((pixels / 255 - 0.45) / 0.22, pixels * 4.0):
        with pytest.raises(ValueError, match="Do not normalise"):
            as_pixels(x, "x")


@pytest.mark.parametrize(
    ("white", "later", "message"), [(255, (0, 1), "from 0 to 1"), (1, (0, 255), "no pixel")]
)
def test_a_run_of_format_1_refuses_pixels_in_other_units(white, later, message):
    inputs = InputFormat((3, 4, 4), scale=white, is_black_to_white=True)
    with pytest.raises(ValueError, match=message):
        inputs.convert(np.linspace(*later, 96).reshape(2, 3, 4, 4), "x")


def test_many_new_categories_find_room(tmp_path):
    def shops(numbers):
        return pd.DataFrame({"shop": [f"s{n}" for n in numbers], "label": [n % 3 for n in numbers]})

    camels_train.fit(tmp_path, shops([*range(4)] * 20), **SMALL)
    model = camels_train.learn(tmp_path, shops([*range(4, 36)] * 20)).model
    assert model.predict(shops(range(36))).labels == [str(n % 3) for n in range(36)]
