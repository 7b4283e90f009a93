"""The runs of `camels fit` that 6cff754 stored give the same answers, and learn on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import camels_train
from support import released_fits as fits
from support.released_checks import assert_matches
from support.releases import command

pytestmark = pytest.mark.filterwarnings("ignore:.*not learned, and read as empty")

# Their third stage has a new category, whose random features now depend on its name.
TABLES = ("table", "number")
EVERY_RUN = [
    pytest.param(name, marks=[pytest.mark.integrations] if "--backbone" in run.flags else [])
    for name, run in fits.RUNS.items()
]


@pytest.fixture
def release(unpack):
    return unpack("6cff754", "fitted")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", EVERY_RUN)
def test_every_stage_answers_and_scores_the_same(expected, name):
    before = contents(f"runs/{name}")
    assert_matches([fits.answers(name, stage) for stage in (1, 2)], expected[name]["stages"])
    assert contents(f"runs/{name}") == before
    assert_matches(fits.evaluation(name), expected[name]["evaluation"])


@pytest.mark.parametrize("name", [run for run in EVERY_RUN if run.values[0] not in TABLES])
def test_a_run_learns_on_and_keeps_its_earlier_stages(expected, name):
    assert_matches(fits.learn_on(name, "third"), expected[name]["third"]["entry"])
    assert_matches(fits.answers(name), expected[name]["third"]["answers"])
    assert_matches([fits.answers(name, stage) for stage in (1, 2)], expected[name]["stages"])


@pytest.mark.parametrize("name", TABLES)
def test_a_table_learns_on_as_well_and_keeps_its_earlier_stages(expected, name):
    entry, released = fits.learn_on(name, "third"), expected[name]["third"]
    for key in ("stage", "rows", "new_classes", "ahead"):
        assert_matches(entry[key], released["entry"][key])
    assert "Lyon" in camels_train.load(f"runs/{name}").inputs.kinds["city"]["values"]
    found, wanted = fits.answers(name), released["answers"]
    if name == "number":  # its outlier is learned, where the release drew it in
        np.testing.assert_allclose(found["values"], wanted["values"], rtol=0.005)
    else:
        assert np.mean(np.array(found["labels"]) == wanted["labels"]) >= 0.9
    assert_matches([fits.answers(name, stage) for stage in (1, 2)], expected[name]["stages"])


@pytest.mark.parametrize(("rows", "factor"), [(slice(1), 1e9), (slice(None), 1e6)])
def test_stored_columns_stand_a_wild_cell_and_a_scale_that_grows(release, rows, factor):
    def part(name):
        with np.load(f"columns-{name}.npz") as arrays:
            return arrays["x"], arrays["y"]

    shutil.copytree("runs/columns", "clean")
    (x, y), earlier = part("large"), part("first")
    clean = camels_train.learn("clean", (x, y), test=earlier)["test"]["score"]
    x[rows, 1] = factor * (x[rows, 1] + 0.5)
    score = camels_train.learn("runs/columns", (x, y), test=earlier)["test"]["score"]
    assert score > clean - (0.01 if rows.stop else 0.1)  # the grown column is lost on these rows
    assert camels_train.learn("runs/columns", (x[:50], y[:50]))["known_rows"] == 50


@pytest.mark.integrations
@pytest.mark.parametrize("name", fits.ADAPTED)
def test_an_adapted_encoder_moves_on(expected, name):
    """Training magnifies rounding, so the scores after it need only be about as good."""
    fits.learn_on(name, "third")
    entry, released = fits.learn_on(name, "large"), expected[name]["large"]
    assert entry["encoder_moved"]
    assert_matches(entry["ahead"], released["ahead"])
    after = released["earlier"].pop("after")
    assert_matches(entry["earlier"], released["earlier"])
    assert entry["earlier"]["after"] >= after - 0.1
    assert_matches(fits.answers(name, stage=3), expected[name]["third"]["answers"])
    assert fits.answers(name)["embeddings"] != fits.answers(name, stage=3)["embeddings"]


@pytest.mark.parametrize("name", ["table", "columns", "embeddings"])
def test_the_data_of_a_stored_stage_is_still_refused(release, name):
    fits.learn_on(name, "third")
    with pytest.raises(ValueError, match=r"[Ss]tage 2"):
        fits.learn_on(name, "second")


def test_a_stored_run_has_a_history_and_says_where_it_cannot_reject(release):
    first, second = (camels_train.load("runs/table", stage=stage) for stage in (1, 2))
    assert first.predict("table-test.csv").known is None
    assert second.predict("table-test.csv").known.isfinite().all()
    for model in (first, second):
        with pytest.raises(ValueError, match="An earlier release stored this stage"):
            model.predict("table-test.csv", reject=0.05)
    camels_train.rename("runs/table", second.classes[0], "renamed")
    assert "renamed the class" in command("history runs/table")
    scores = camels_train.evaluate("runs/table", "table-test.csv")["scores"]
    assert scores[2] == pytest.approx(scores[1], abs=0.06)


def test_a_stored_evaluation_is_reported(release):
    evaluation = json.loads(Path("runs/table/evaluation.json").read_text())
    command("report runs/table")
    page = Path("runs/table/report/report.html").read_text(encoding="utf-8")
    assert evaluation["data"] in page
    assert f"{100 * evaluation['scores'][0]:.1f}" in page


def test_a_stored_run_is_overwritten_whole(release):
    command("fit runs/table --data embeddings-first.npz --random-features 16 --overwrite")
    assert camels_train.load("runs/table").classes == ["0", "1", "2"]
    assert not list(Path("runs/table").rglob("stage-2*"))


def table_inputs(preprocessing):
    frame, columns = pd.read_csv("table-test.csv", parse_dates=["start", "end"]), []
    for column in preprocessing["columns"]:
        cells = frame[column["name"]]
        if "values" in column:
            cells = cells.map({value: place for place, value in enumerate(column["values"])})
        elif cells.dtype.kind == "M":
            cells = (cells - pd.Timestamp(0)).dt.total_seconds()
        columns.append(cells.to_numpy(float))
    return {"columns": np.stack(columns, axis=1)}


def text_inputs(preprocessing):
    from tokenizers import Tokenizer

    texts = [preprocessing["prefix"] + text for text in pd.read_csv("text-test.csv")["text"]]
    rows = Tokenizer.from_str(json.dumps(preprocessing["tokenizer"])).encode_batch(texts)
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
    }


def image_inputs(preprocessing):
    from PIL import Image

    height, width = preprocessing["shape"][1:]
    resample, images = Image.Resampling[preprocessing["resample"].upper()], []
    for path in sorted(Path("photos-test").glob("*/*.png")):
        with Image.open(path) as image:
            half, x, y = preprocessing["crop"] * min(image.size) / 2, *np.divide(image.size, 2)
            box = (x - half, y - half, x + half, y + half)
            images.append(np.array(image.resize((width, height), resample, box)))
    return {"images": np.stack(images).transpose(0, 3, 1, 2)}


@pytest.mark.integrations
@pytest.mark.parametrize(
    ("name", "inputs"), [("table", table_inputs), ("prompted", text_inputs), ("hub", image_inputs)]
)
def test_a_server_that_follows_the_released_docs_serves_a_new_export(expected, name, inputs):
    import onnxruntime

    metadata = fits.export(name)
    assert metadata["classes"] == expected[name]["export"]["classes"]
    assert metadata["preprocessing"].keys() >= expected[name]["export"]["preprocessing"].keys()
    session = onnxruntime.InferenceSession(f"runs/{name}/model.onnx")
    outputs = session.run(["probabilities", "embeddings"], inputs(metadata["preprocessing"]))
    served = {
        "labels": [metadata["classes"][best] for best in outputs[0].argmax(axis=1)],
        "confidence": outputs[0].max(axis=1).tolist(),
        "embeddings": outputs[1][:, :8].tolist(),
    }
    assert_matches(served, {key: expected[name]["stages"][-1][key] for key in served})
