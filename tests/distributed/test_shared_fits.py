"""`camels fit` and `learn` under torchrun."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import camels_train
from support import backbones
from support.changed_runs import contents
from support.fitted_runs import trips
from support.processes import finish, start

SCRIPT = Path(__file__).with_name("fitting.py")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Over 2,048 rows are held out, so that only some of them calibrate."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    y = np.sort(random.integers(6, size=24_000))
    x = random.normal(size=(6, 128))[y] + 4 * random.normal(size=(len(y), 128))
    x = (x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float32)
    np.savez(folder / "first.npz", x=x[:18_000], y=y[:18_000])
    corrected = np.where(np.arange(len(y)) < 18_000, 0, y)
    np.savez(folder / "corrected.npz", x=x[17_900:22_000], y=corrected[17_900:22_000])
    np.savez(folder / "few.npz", x=x[22_000:22_010], y=y[22_000:22_010])
    np.savez(folder / "more.npz", x=x[22_010:], y=y[22_010:])
    for name, cities, seed in [("first", ["Oslo"], 0), ("later", ["Rome", "Oslo"], 1)]:
        frame = trips(900, cities, seed).rename(columns={"fare": "label"})
        frame.to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def together(data, tmp_path_factory):
    finish(start(SCRIPT, data, folder := tmp_path_factory.mktemp("together"), ranks=2))
    return folder


@pytest.fixture(scope="module")
def found(together):
    return [json.loads((together / f"rank{rank}.json").read_text()) for rank in range(2)]


def assert_the_same_run(first, second, query):
    for own, theirs in zip(*map(camels_train.history, (first, second)), strict=True):
        for key in ("rows", "corrected_rows", "ahead", "held_out", "regularization"):
            assert own[key] == (theirs[key] and pytest.approx(theirs[key], rel=1e-5))
    models = [camels_train.load(run) for run in (first, second)]
    own, theirs = (model.predict(query) for model in models)
    torch.testing.assert_close(own[-2:], theirs[-2:], rtol=1e-5, atol=1e-5)
    assert getattr(own, "labels", None) == getattr(theirs, "labels", None)
    assert models[0].known_threshold(0.05) == pytest.approx(models[1].known_threshold(0.05), 1e-5)


def test_two_ranks_each_do_half_and_get_the_answers_of_one(data, together, found, tmp_path):
    alone = runpy.run_path(str(SCRIPT))["learn_all"](data, tmp_path)
    assert_the_same_run(together / "embeddings", tmp_path / "embeddings", data / "more.npz")
    assert_the_same_run(together / "table", tmp_path / "table", data / "later.csv")
    for each in found:
        assert np.divide(each["work"], alone) == pytest.approx(0.5, abs=0.1)


def test_every_rank_gets_the_error(together, found):
    for each in found:
        assert "differ in their data" in each["other data"]
        assert "without torchrun" in each["adapt"]
        assert "--overwrite" in each["occupied"]
    assert not (together / "refused").exists()


def test_an_estimator_is_its_ranks_own(found):
    assert found[1]["own"] == [1]


def test_a_rank_that_dies_ends_the_job_and_leaves_the_run(data, together):
    before = contents(together / "embeddings")
    assert "exitcode" in finish(start(SCRIPT, data, together, "fail", ranks=2), succeeds=False)
    assert contents(together / "embeddings") == before


@pytest.mark.integrations
def test_the_command_on_text(tmp_path):
    texts, labels = backbones.sentences(["red", "blue", "grey"], 2000)
    pd.DataFrame({"text": texts, "label": labels}).to_csv(path := tmp_path / "a.csv", index=False)
    bert = backbones.save_bert(tmp_path / "bert")
    flags = "--data", path, "--backbone", bert, "--random-features", 64
    said = finish(start("-m", "camels_train", "fit", tmp_path / "two", *flags, ranks=2))
    assert said.count("2,000 samples") == 1
    camels_train.fit(tmp_path / "one", path, backbone=bert, random_features=64)
    assert_the_same_run(tmp_path / "two", tmp_path / "one", texts[:100])
