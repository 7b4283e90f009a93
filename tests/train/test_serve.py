"""What a real server answers, and how it changes each kind of run."""

import base64
import errno
import io
import json
import os
import shutil
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import camels_train
from camels_train.errors import UserError
from camels_train.learner import saving
from camels_train.store import files
from camels_train.store.lock import locked
from support import backbones, pictures
from support.fitted_runs import SMALL, X, Y, trips
from support.servers import Client, command_serving, serving
from support.small_runs import SmallRuns

ROWS = X + np.random.default_rng(0).random(X.shape, np.float32)
ROWS, LABELS = ROWS.astype(np.float32), Y.astype(str)
PROBES = ROWS[-20:].tolist()


def rows(start, stop):
    return {"inputs": ROWS[start:stop].tolist(), "labels": LABELS[start:stop].tolist()}


def records(frame):
    return json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


def stored_confidence(run, stage=None):
    return camels_train.load(run, stage=stage).predict(np.array(PROBES)).confidence.tolist()


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    run = tmp_path_factory.mktemp("fitted") / "run"
    camels_train.fit(run, (ROWS[:400], LABELS[:400]), **SMALL)
    return run


@pytest.fixture
def run(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "run")


@pytest.fixture
def client(run):
    with serving(run) as client:
        yield client


def test_it_answers_as_the_stored_model_does(run, client):
    model, inputs = camels_train.load(run), np.vstack([ROWS[-20:], 16 - ROWS[:1]])
    expected = model.top_k(inputs, 2)
    found = client.ok("/predict", inputs=inputs.tolist(), top_k=2, embeddings=True)["predictions"]
    assert [[own["label"] for own in each["top"]] for each in found] == expected.labels
    assert [each["confidence"] for each in found] == pytest.approx(expected.confidence[:, 0], 1e-4)
    assert [each["known"] for each in found] == pytest.approx(expected.known, 1e-4)
    assert np.allclose([each["embedding"] for each in found], expected.embeddings, atol=1e-5)
    found = client.ok("/predict", inputs=inputs.tolist(), top_k=2, reject=0.05)["predictions"]
    assert [each["label"] or "" for each in found] == model.predict(inputs, reject=0.05).labels
    known = pytest.approx(float(expected.known[-1]), 1e-4)
    assert found[-1] == {"label": None, "confidence": None, "known": known, "top": []}
    (plain,) = client.ok("/predict", inputs=PROBES[:1])["predictions"]
    assert plain.keys() == {"label", "confidence", "known"}
    about = client.get("/model").json()
    assert (about["takes"], about["shape"], about["classes"]) == ("arrays", [64], model.classes)


def test_each_change_is_stored_and_answers_at_once(run, client):
    before = client.answers(PROBES, "confidence")
    learned = client.ok("/learn", **rows(400, 450), weights=[2] * 50)
    assert (learned["stage"], learned["summary"][0]) == (2, "Stage 2 learned 50 rows.")
    assert before != client.answers(PROBES, "confidence") == stored_confidence(run)
    assert "has learned this data already" in client.refused(409, "/learn", **rows(400, 450))

    assert "took back the learning of 50 rows" in client.ok("/undo")["summary"][0]
    assert client.answers(PROBES, "confidence") == before
    assert "Nothing can be undone" in client.refused(409, "/undo")

    client.ok("/rename", old=3, new="three")
    client.ok("/forget", **{"class": "4"})
    assert client.get("/model").json()["classes"][2:5] == ["2", "three", "5"]
    forgotten = client.ok("/forget", **rows(395, 405))["record"]
    assert (forgotten["rows"], forgotten["never_learned"]) == (5, 5)
    assert client.ok("/forget", inputs=ROWS[:3].tolist())["record"]["rows"] == 3
    assert client.get("/health").json() == {"status": "ok", "stage": 7}
    assert client.answers(PROBES, "confidence") == stored_confidence(run)


def test_it_follows_the_commands(run, client):
    camels_train.forget(run, ROWS[:400][Y[:400] == 7])
    assert "7" not in client.answers(ROWS[Y == 7].tolist())
    assert client.ok("/learn", **rows(400, 402))["stage"] == 3
    with locked(run):
        assert client.refused(409, "/undo") == "Another process is training in RUN."
        assert client.ok("/predict", inputs=PROBES)["stage"] == 3
    camels_train.fit(run, (ROWS[:60, :8], LABELS[:60]), overwrite=True, **SMALL)
    assert client.ok("/predict", inputs=[[1] * 8])["stage"] == 1
    assert client.ok("/learn", inputs=[[1] * 8], labels=["1"])["stage"] == 2


def test_an_outdated_model_never_answers(run, client):
    camels_train.forget(run, ROWS[:5])
    (stage,) = run.glob("*/stage-2.pt")
    stage.rename(hidden := run / "hidden")
    assert (
        client.refused(503, "/predict", inputs=PROBES) == "RUN/model-1/stage-2.pt does not exist."
    )
    assert client.get("/health").status_code == 503
    hidden.rename(stage)
    assert client.ok("/predict", inputs=PROBES)["stage"] == 2


def test_a_change_that_cannot_be_stored_leaves_no_trace(run, client, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    before = client.answers(PROBES, "confidence")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fail)
        cause = client.refused(503, "/learn", **rows(400, 450))
    assert cause.startswith("Could not write RUN/model-1/")
    assert client.answers(PROBES, "confidence") == before
    assert client.ok("/learn", **rows(400, 450))["record"]["rows"] == 50


def test_a_failure_after_the_swap_leaves_memory_and_disk_agreeing(run, client, monkeypatch):
    def fail(path):
        raise UserError(f"Could not remove {path}.")

    with monkeypatch.context() as patch:
        patch.setattr(files, "remove", fail)
        assert "Could not remove RUN/" in client.refused(503, "/forget", **rows(0, 5))
    assert client.get("/health").json()["stage"] == 2
    assert client.answers(PROBES, "confidence") == stored_confidence(run)
    assert client.ok("/forget", **rows(0, 5))["record"]["never_learned"] == 5
    assert not list(run.glob("*/*-1.pt"))


def test_predictions_go_on_during_a_change_and_do_not_see_it(client, monkeypatch):
    has_learned, may_store, add_stage = threading.Event(), threading.Event(), saving.add_stage

    def wait_and_store(*arguments):
        has_learned.set()
        assert may_store.wait(60)
        add_stage(*arguments)

    monkeypatch.setattr(saving, "add_stage", wait_and_store)
    before = client.ok("/predict", inputs=PROBES)
    with ThreadPoolExecutor() as pool:
        change = pool.submit(client.ok, "/learn", **rows(400, 500))
        assert has_learned.wait(60)
        during = client.ok("/predict", inputs=PROBES)
        may_store.set()
        assert change.result()["stage"] == 2
    assert during == before != client.ok("/predict", inputs=PROBES)


def test_under_load_each_answer_is_that_of_one_stored_stage(run, client):
    is_done = threading.Event()

    def predict():
        seen = []
        with Client(client.base_url, {}) as own:
            while not is_done.is_set():
                found = own.ok("/predict", inputs=PROBES)
                seen.append((found["stage"], [each["confidence"] for each in found["predictions"]]))
        return seen

    def learn(start):
        with Client(client.base_url) as own:
            stage = own.ok("/learn", **rows(start, start + 10))["stage"]
            assert own.ok("/predict", inputs=PROBES)["stage"] >= stage
        return stage

    with ThreadPoolExecutor(7) as pool:
        readers = [pool.submit(predict) for _ in range(4)]
        try:
            stages = list(pool.map(learn, range(400, 460, 10)))
        finally:
            is_done.set()
    assert sorted(stages) == list(range(2, 8))
    expected = {stage: stored_confidence(run, stage) for stage in range(1, 8)}
    for seen in (reader.result() for reader in readers):
        numbers = [stage for stage, _ in seen]
        assert numbers == sorted(numbers)
        assert len(set(numbers)) > 2
        assert all(confidence == expected[stage] for stage, confidence in seen)


def test_an_acknowledged_change_survives_a_kill(run, tmp_path):
    with command_serving(run, tmp_path / "token") as (process, client):
        assert stat.S_IMODE((tmp_path / "token").stat().st_mode) == 0o600
        client.ok("/learn", inputs=PROBES, labels=["a secret"] * len(PROBES))
        process.send_signal(signal.SIGKILL)
        assert process.communicate()[0] == ""
    with serving(run) as client:
        assert client.answers(PROBES).count("a secret") > len(PROBES) / 2
        assert client.ok("/undo")["stage"] == 3


def test_a_files_new_name_is_synced_too(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda each: synced.append((os.fstat(each), file.exists())))
    files.write_atomically(file := tmp_path / "file", b"content")
    assert [(stat.S_ISDIR(found.st_mode), is_there) for found, is_there in synced] == [
        (False, False),
        (True, True),
    ]


def test_a_change_whose_folder_fails_to_sync_is_not_acknowledged(client, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", sync)
    code = errno.EIO
    assert "Could not sync RUN" in client.refused(503, "/learn", **rows(400, 402))
    code = errno.EINVAL  # from a file system that cannot
    assert client.ok("/learn", **rows(400, 402))["stage"] == 2


def test_a_table_with_ids_and_a_numeric_target(tmp_path):
    table = trips(320).round({"km": 3, "fare": 3}).assign(trip_id=2**60 + np.arange(320))
    settings = {"label_column": "fare", "id_column": "trip_id", **SMALL}
    camels_train.fit(run := tmp_path / "run", table[:300], **settings)
    later, unlabelled = records(table[300:]), records(table[300:].drop(columns="fare"))
    with serving(run) as client:
        expected = camels_train.load(run).predict(table[300:]).values
        assert client.answers(unlabelled, "value") == pytest.approx(expected)
        is_rejected = camels_train.load(run).predict(table[300:], reject=0.5).values.isnan()
        assert 0 < is_rejected.sum() < 20
        values = client.answers(unlabelled, "value", reject=0.5)
        assert [value is None for value in values] == is_rejected.tolist()
        assert client.ok("/learn", inputs=later[:10])["record"]["rows"] == 10
        fares = table["fare"][310:].tolist()
        assert client.ok("/learn", inputs=unlabelled[10:], labels=fares)["record"]["rows"] == 10
        corrected = client.ok("/learn", inputs=unlabelled[:1], labels=[1050])
        assert corrected["record"]["corrected_rows"] == 1
        gone = [*records(table[:2]), later[15]]
        assert client.ok("/forget", inputs=gone)["record"]["rows"] == 3

        first = unlabelled[0]
        for body, cause in [
            ({"inputs": [{"km": 1}]}, "lacks the columns 'start'"),
            ({"inputs": [first, first | {"kms": 1}]}, "inputs[1] differ in the keys kms"),
            ({"inputs": [first | {"km": "far"}]}, "column 'km': 'far' is not a number"),
            ({"inputs": [first | {"km": [1]}]}, "inputs[0]['km'] must be a string, a number"),
            ({"inputs": [first | {"km": 10**400}]}, "is not a finite number"),
            ({"inputs": [first | {"city": "x" * 20_000}]}, "has over 10,000 characters"),
            ({"inputs": ["trips.csv"]}, "takes records"),
            ({"inputs": [first], "top_k": 2}, "predicts a number"),
        ]:
            assert cause in client.refused(422, "/predict", **body)
        assert "with the key 'fare'" in client.refused(422, "/learn", inputs=[first])
        assert "twice" in client.refused(422, "/learn", inputs=later[:1], labels=[1])

        cells = [None, True, "", "NaN", "2024-13-45", "\0", "1e400", -1e300, 10**30, 1e38, 0]
        for cell in cells:
            for route in ("/predict", "/learn", "/forget"):
                odd = [dict.fromkeys(later[0], cell), later[0] | {"end": cell, "fare": cell}]
                assert client.post(route, json={"inputs": odd}).status_code in (200, 409, 422)


def test_a_run_of_train_predicts_for_images_and_takes_no_change(tmp_path):
    runs = SmallRuns(tmp_path)
    runs.train("run", "cpu", method="sgd")
    x = np.load(runs.data)["x_test"][::10]
    images = [Image.fromarray(each) for each in x]
    images[0].save(path := tmp_path / "photo.png")
    pictures.save_deep_colour(np.ones((4, 4), np.uint16), deep := tmp_path / "deep.png")
    expected = camels_train.load(tmp_path / "run").predict(x).confidence
    with serving(tmp_path / "run", max_pixels=1000) as client:
        for inputs in (
            x.tolist(),
            [encoded(each) for each in images],
            ["data:image/tiff;base64," + encoded(each, "TIFF") for each in images],
        ):
            assert client.answers(inputs, "confidence") == pytest.approx(expected)
        for text, cause in [
            (str(path), "inputs[0] is not base64"),
            ("abcd", "inputs[0] is damaged, or none of BMP"),
            (encoded(images[0])[:100], "inputs[0] is a damaged image"),
            (encoded(Image.new("L", (1, 900))), "at most 100 times the other"),
            (base64.b64encode(deep.read_bytes()).decode(), "16 bits for each colour"),
        ]:
            assert cause in client.refused(422, "/predict", inputs=[text])
        assert "1,000 pixels" in client.refused(413, "/predict", inputs=[encoded(images[0])] * 16)
        assert "can only predict" in client.refused(409, "/undo")


def test_an_adapted_encoder_learns_on_and_forgets_only_once_frozen(tmp_path):
    module = torch.nn.Linear(64, 16)
    classifier = camels_train.Classifier(encoder=module, adapt=True, epochs=1, **SMALL)
    classifier.fit(ROWS[:200], LABELS[:200]).save(run := tmp_path / "run")
    with serving(run, model=module) as client:
        assert client.ok("/learn", **rows(200, 230))["record"]["rows"] == 30
        expected = camels_train.load(run, model=module).predict(np.array(PROBES)).confidence
        assert client.answers(PROBES, "confidence") == pytest.approx(expected)
        assert "The encoder has adapted" in client.refused(422, "/forget", **rows(0, 2))
        assert client.ok("/forget", **rows(0, 2), frozen=True)["record"]["is_frozen"]
        expected = camels_train.load(run, model=module).predict(np.array(PROBES)).confidence
        assert client.answers(PROBES, "confidence") == pytest.approx(expected)


def test_an_own_module_is_served_and_a_function_is_not(tmp_path):
    module = torch.nn.Linear(64, 16)
    for name, encoder in [("module", module), ("function", lambda x: x)]:
        classifier = camels_train.Classifier(encoder=encoder, **SMALL)
        classifier.fit(ROWS[:100], LABELS[:100]).save(tmp_path / name)
    with serving(tmp_path / "module", model=module) as client:
        assert client.ok("/learn", **rows(100, 110))["record"]["rows"] == 10
        assert client.ok("/forget", **rows(0, 2))["record"]["rows"] == 2
    with pytest.raises(ValueError, match="encoder is a function"):
        camels_train.serve(tmp_path / "function", model=lambda x: x, port=0)


@pytest.mark.integrations
def test_texts_stay_texts_and_are_not_logged(tmp_path, monkeypatch, capfd, recwarn):
    monkeypatch.chdir(tmp_path)
    backbone = backbones.save_bert(tmp_path / "bert", [*backbones.WORDS, "photo", ".", "png"])
    texts, labels = backbones.sentences(["red", "green"], 60)
    camels_train.fit(run := tmp_path / "run", (texts, labels), backbone=backbone, **SMALL)
    Image.new("L", (8, 8)).save("photo.png")
    with serving(run) as client:
        assert client.answers(texts) == camels_train.load(run).predict(texts).labels
        assert client.answers([{"text": texts[0], "id": 7}]) == labels[:1]
        assert client.ok("/learn", inputs=["photo.png"], labels=["file"])["record"]["rows"] == 1
        assert client.answers(["photo.png"]) == ["file"]
        assert client.ok("/forget", inputs=["photo.png", texts[0]])["record"]["rows"] == 2
        assert client.ok("/forget", inputs=texts[1:2], labels=labels[1:2])["record"]["rows"] == 1
        assert len(client.answers(["", " ", "\0"])) == 3
        for _ in range(2):
            (warning,) = client.ok("/predict", inputs=["秘密 秘密 秘密"])["warnings"]
            assert "秘密" in warning
    assert "秘密" not in "".join([*capfd.readouterr(), *(str(each.message) for each in recwarn)])

    monkeypatch.setattr("sentence_transformers.SentenceTransformer.modalities", ["text", "image"])
    with pytest.raises(ValueError, match="would open a text that names a file"):
        camels_train.serve(run, port=0)


@pytest.mark.integrations
def test_images_that_came_as_files_are_forgotten_by_their_bytes(tmp_path):
    folder = backbones.write_images(tmp_path / "images", [0, 1], slice(150))
    backbone = backbones.save_timm(tmp_path / "timm")
    camels_train.fit(run := tmp_path / "run", folder, backbone=backbone, **SMALL)
    paths = sorted(folder.glob("1/*"))[:3]
    inputs = [base64.b64encode(path.read_bytes()).decode() for path in paths]
    with serving(run) as client:
        expected = camels_train.load(run).predict(paths).confidence
        assert client.answers(inputs, "confidence") == pytest.approx(expected)
        assert client.ok("/forget", inputs=inputs)["record"]["rows"] == 3
        assert client.ok("/learn", inputs=inputs, labels=[1, 1, 1])["record"]["rows"] == 3
        assert "not base64" in client.refused(422, "/learn", inputs=[str(paths[0])], labels=[1])
