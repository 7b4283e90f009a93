"""What a run's folder holds after a change or a kill, and what its files give away."""

import contextlib
import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest
from sklearn.base import clone

import camels_train
from camels_train import Classifier
from camels_train.errors import AlreadyLearned
from camels_train.experiments import pool
from support.backbones import save_bert, sentences
from support.fitted_runs import digits
from support.kills import listing, states_during

EXPORT = b"\x08\x0a\x12\x07pytorch ... camels_format_version"  # all that tells ours from others
TINY = {"random_features": 16}


def rows(classes):
    return digits(classes, slice(200))


def fit(run, classes=(0, 1), **flags):
    return camels_train.fit(run, rows(classes), **TINY, **flags)


def learn(run):
    return camels_train.learn(run, rows([2, 3]))


def save_further(run):
    later = rows([2, 3])
    Classifier.load(run).partial_fit(later.drop(columns="label"), later["label"]).save(run)


FIT_CHANGES = {
    "learn": learn,
    "overwrite": lambda run: fit(run, [4, 5], overwrite=True),
    "save": save_further,
}


@pytest.fixture
def run(tmp_path):
    fit(tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("change", FIT_CHANGES.values(), ids=FIT_CHANGES)
def test_an_outdated_export_is_removed_with_a_word(run, change):
    for name in ("model.onnx", "first.onnx"):
        (run / name).write_bytes(EXPORT)
    with pytest.warns(UserWarning, match="model.onnx was removed.*camels export"):
        change(run)
    assert [path.name for path in run.glob("*.onnx")] == ["first.onnx"]


@pytest.mark.integrations
def test_a_real_export_is_known_and_a_converted_one_stays(run):
    import onnx

    model = onnx.load(camels_train.export(run))
    with pytest.warns(UserWarning, match="model.onnx was removed"):
        learn(run)
    model.producer_name = "onnx.quantize"
    onnx.save(model, run / "model.onnx")
    with pytest.warns(UserWarning, match="It stays, as camels did not write it"):
        fit(run, overwrite=True)
    assert onnx.load(run / "model.onnx") == model


def test_scores_and_reports_go_with_their_run_and_the_users_files_stay(command, run):
    camels_train.evaluate(run, rows([0, 1]))
    command("report run")
    with pytest.warns(UserWarning, match="report.html was removed.*camels report"):
        learn(run)
    assert {"evaluation.json", "report"} & set(listing(run)) == {"evaluation.json"}
    command("report run")
    shutil.copytree(run / "model-1", run / "model-2")
    (run / "model-3").mkdir()
    for name in ("report/theorem.png", "model-1/notes.txt"):
        (run / name).write_text("mine")
    backup = listing(run / "model-2")
    with pytest.warns(UserWarning, match="report.html was removed"):
        fit(run, overwrite=True)
    assert not (run / "evaluation.json").exists()
    left = [listing(run / name) for name in ("report", "model-1", "model-2")]
    assert left == [["theorem.png"], ["notes.txt"], backup]
    assert (run / "model-3").is_dir()


def without_numbers(names):
    return [re.sub(r"model-\d+", "model-N", name) for name in names]


@pytest.mark.filterwarnings("ignore:.*was removed")
@pytest.mark.parametrize("kind", ["first", "learn", "overwrite"])
def test_a_killed_fit_leaves_nothing_once_it_is_given_again(tmp_path, kind):
    run, change = tmp_path / "run", FIT_CHANGES.get(kind, fit)
    if kind != "first":
        fit(run)
        (run / "model.onnx").write_bytes(EXPORT)
    states = states_during(lambda: change(run), run, tmp_path / "states")
    assert len(states) > 6
    for state in states:
        if (state / "model.onnx").exists():
            assert camels_train.load(state).classes == ["one", "zero"]
        # It is refused if it had been stored already.
        with contextlib.suppress(ValueError):
            change(state)
        assert without_numbers(listing(state)) == without_numbers(listing(run))
        assert camels_train.load(state).classes == camels_train.load(run).classes


def test_a_killed_reader_of_a_run_leaves_nothing_once_it_is_given_again(command, run, tmp_path):
    rows([0, 1]).to_csv("rows.csv", index=False)

    def write_outputs(folder):
        for line in (
            f"predict {folder} rows.csv --out {folder}/labels.csv --embeddings {folder}/z.npy",
            f"evaluate {folder} rows.csv --out {folder}/scores.csv",
        ):
            assert command(f"{line} --overwrite").exit_code == 0

    states = states_during(lambda: write_outputs(run), run, tmp_path / "states")
    half_done = [state for state in states if list(state.glob("*.camels-partial"))]
    assert len(half_done) >= 3
    for state in half_done:
        write_outputs(state)
        assert listing(state) == listing(run)


def files_with(text, folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in found if str(text).encode() in path.read_bytes()]


@pytest.fixture
def umask():
    before = os.umask(0o007)
    yield
    os.umask(before)


def modes(folder):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob("*")}


def test_a_fit_holds_no_absolute_path_and_loses_those_of_a_release(command, tmp_path):
    run, data = tmp_path / "run", tmp_path / "first.csv"
    rows([0, 1]).to_csv(data, index=False)
    assert camels_train.fit(run, data, **TINY)["data"] == "first.csv"
    camels_train.evaluate(run, data)
    assert not files_with(tmp_path, run)
    for file in run.glob("*.json"):
        file.write_text(file.read_text().replace("first.csv", str(data)))
    command(f"report {run}")
    assert not files_with(tmp_path, run / "report")
    with pytest.warns(UserWarning, match="report.html was removed"):
        learn(run)
    assert not files_with(tmp_path, run)


@pytest.mark.integrations
def test_a_stored_encoder_follows_the_umask_and_does_not_say_where_it_was(tmp_path, umask):
    run, bert = tmp_path / "run", save_bert(tmp_path / "bert")
    settings = Path(bert, "tokenizer_config.json")
    origin = {"special_tokens_map_file": f"{bert}/tokens.json", "cache_path": bert}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | origin))
    texts, labels = sentences(["red", "blue"], 40)
    camels_train.fit(run, (texts, labels), backbone=bert, **TINY)
    shutil.rmtree(bert)
    camels_train.learn(run, sentences(["green"], 20))
    anew = clone(Classifier.load(run)).fit(texts, labels)
    anew.save(run / "anew")
    assert anew.score(texts, labels) > 0.8
    assert not files_with(tmp_path, run)
    assert modes(run) == {(True, 0o770), (False, 0o660)}


def train(run, **flags):
    return camels_train.train(rows([0, 1]), out=run, epochs=1, hidden_dim=8, **flags)


def train_further(run, **flags):
    return camels_train.learn(run, rows([2, 3]), epochs=1, **flags)


def test_a_trained_runs_export_goes_when_its_model_changes(tmp_path):
    export, of_a_stage = tmp_path / "model.onnx", tmp_path / "stage-2" / "model.onnx"
    export.write_bytes(EXPORT)
    train(tmp_path)
    train(tmp_path, resume=True)
    assert export.exists()  # of a model that was never here
    with pytest.warns(UserWarning, match="model.onnx was removed"):
        train_further(tmp_path)
    assert not export.exists()
    camels_train.evaluate(tmp_path, rows([0, 1]))
    for path in (export, of_a_stage):
        path.write_bytes(EXPORT)
    with pytest.warns(UserWarning, match="model.onnx was removed"):
        train(tmp_path, overwrite=True)
    assert not {"model.onnx", "evaluation.json", "stage-2"} & set(listing(tmp_path))


@pytest.mark.filterwarnings("ignore:.*was removed", "ignore:.*is unfinished", "ignore:.*not used")
@pytest.mark.parametrize("kind", ["first", "learn", "overwrite", "seeds"])
def test_a_killed_training_leaves_nothing_once_it_is_given_again(tmp_path, kind):
    run, seeds = tmp_path / "run", {"seeds": 1} if kind == "seeds" else {}
    model = "seed-0" if seeds else ""

    def change(folder):
        if kind == "learn":
            return train_further(folder, overwrite=True)
        return train(folder, overwrite=True, seed=0, lr=0.01, **seeds)

    if kind != "first":
        train(run, **seeds)
        if kind == "overwrite":
            train_further(run)
        (run / model / "model.onnx").write_bytes(EXPORT)
        before = camels_train.load(run / model).predict(rows([0])).confidence.tolist()
    for state in states_during(lambda: change(run), run, tmp_path / "states"):
        if (state / model / "model.onnx").exists():
            assert camels_train.load(state / model).predict(rows([0])).confidence.tolist() == before
        with contextlib.suppress(AlreadyLearned):
            change(state)
        assert listing(state) == listing(run)


def test_a_training_records_no_absolute_path_and_still_resumes(command, tmp_path, umask):
    run, data = tmp_path / "run", tmp_path / "first.csv"
    rows([0, 1]).to_csv(data, index=False)
    digits([0, 1], slice(200, 300)).to_csv(tmp_path / "test.csv", index=False)
    flags = {"test": tmp_path / "test.csv", "data_dir": tmp_path / "sets", "epochs": 1}
    assert camels_train.train(data, out=run, **flags)["config"]["data"] == "first.csv"
    camels_train.train(out=run, resume=True)
    camels_train.evaluate(run, data)
    command(f"predict {run} {data} --out {run}/labels.csv --embeddings {run}/z.npy")
    assert not files_with(tmp_path, run)
    for file in run.glob("*.json"):  # as a release wrote them
        text = file.read_text().replace("first.csv", str(data))
        detail = f'"backend_detail": "did not load ({tmp_path}/my lib/_cpu.so: bad) '
        file.write_text(text.replace('"backend_detail": "', detail))
    train_further(run)
    assert not files_with(tmp_path, run)
    assert "(_cpu.so: bad)" in (run / "results.json").read_text()
    assert modes(run) == {(True, 0o770), (False, 0o660)}


def test_replaced_seeds_still_find_their_data_when_more_are_added(tmp_path):
    run, data = tmp_path / "run", tmp_path / "first.csv"
    rows([0, 1]).to_csv(data, index=False)
    for overwrite in (False, True):
        camels_train.train(data, out=run, seeds=1, epochs=1, hidden_dim=8, overwrite=overwrite)
    first, added = camels_train.train(out=run, seeds=2, resume=True)
    assert added["digests"] == first["digests"]
    assert not files_with(tmp_path, run)


def test_a_pool_reads_back_a_run_whose_data_had_an_absolute_path(tmp_path):
    rows([0, 1]).to_csv(data := tmp_path / "first.csv", index=False)
    stated = {"data": str(data), "method": "sgd", "epochs": 1, "tasks": 1}
    jobs = [(tmp_path / "run", stated)]
    assert list(pool.run_all(jobs, workers=1)) == list(pool.run_all(jobs, workers=1))
