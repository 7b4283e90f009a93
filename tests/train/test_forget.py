"""Erasing rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import camels_train
from camels_train import Classifier, Regressor
from support.changed_runs import (
    EMBEDDINGS,
    LABELS,
    answers,
    assert_like_a_refit,
    contents,
    rows,
    stored_tensors,
)
from support.fitted_runs import SMALL, X, Y, trips


def test_rows_of_any_stage_go_and_others_are_only_counted(tmp_path):
    camels_train.fit(tmp_path, rows(0, 400), **SMALL)
    camels_train.learn(tmp_path, rows(400, 800))
    stage = camels_train.forget(tmp_path, EMBEDDINGS[np.r_[300:500, 1000:1030]])
    assert (stage["rows"], stage["never_learned"]) == (200, 30)
    left = np.r_[:300, 500:800]
    assert_like_a_refit(answers(tmp_path), EMBEDDINGS[left], LABELS[left])

    before = contents(tmp_path)
    assert camels_train.forget(tmp_path, rows(300, 500))["never_learned"] == 200
    assert contents(tmp_path) == before
    assert camels_train.learn(tmp_path, rows(300, 500))["rows"] == 200


def holds(folder, row):
    """Whether any stored vector, or the end of one, points along the row."""
    row = torch.tensor(row).double()
    for tensor in stored_tensors(folder):
        for matrix in (tensor, tensor.mT) if tensor.ndim > 1 else ():
            if matrix.shape[-1] >= len(row) and matrix.numel():
                vectors = matrix.double().flatten(end_dim=-2)
                for end in (vectors[:, -len(row) :], vectors[:, -len(row) - 1 : -1]):
                    if end.shape[1] == len(row) and torch.cosine_similarity(end, row).max() > 0.9:
                        return True
    return False


def test_no_file_gives_a_forgotten_row_back(command):
    """A class of one row is the plainest leak: its mean is that row."""
    secret = np.random.default_rng(1).normal(size=(1, 128)).astype(np.float32)
    secret /= np.linalg.norm(secret)
    run = command.folder / "run"
    camels_train.fit(run, rows(0, 300), undo_depth=3, **SMALL)
    np.savez("Jane.npz", x=secret, y=["Jane's complaint"])
    camels_train.learn(run, "Jane.npz")
    camels_train.learn(run, rows(300, 400))
    camels_train.evaluate(run, (np.r_[secret, EMBEDDINGS[:9]], ["Jane's complaint", *LABELS[:9]]))
    assert command("report run").exit_code == 0
    assert holds(run, secret[0])

    with pytest.warns(UserWarning, match="report.html was removed"):
        camels_train.forget(run, secret)
    assert not holds(run, secret[0])
    assert not any(b"Jane" in content for content in contents(run).values())
    assert len(list(run.rglob("sums-*"))) == 1
    assert len(camels_train.load(run, stage=1).classes) == 10  # which never had it
    with pytest.raises(ValueError, match="rows that have been forgotten"):
        camels_train.load(run, stage=3)


def test_a_category_goes_with_its_rows(tmp_path):
    frame = pd.concat([trips(400), trips(30, ("Tiny Village",), 1)], ignore_index=True)
    camels_train.fit(tmp_path / "run", frame, label_column="fare", **SMALL)
    assert any(b"Tiny Village" in content for content in contents(tmp_path / "run").values())
    frame[400:].iloc[::-1, ::-1].to_csv(tmp_path / "erase.csv", index=False)
    assert camels_train.forget(tmp_path / "run", tmp_path / "erase.csv")["rows"] == 30
    assert not any(b"Tiny Village" in content for content in contents(tmp_path / "run").values())


def people(count, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.integers(18, 9999, (count, 2)), columns=["age", "income"])
    frame["city"] = random.choice(["Oslo", "Rome"], count)
    return frame.assign(label=np.where(frame["age"] > 5000, "old", "young"))


def test_a_late_category_and_the_files_of_one_person_lose_their_names(command):
    camels_train.fit("run", people(300), **SMALL)
    own = people(8, 1).assign(city="Jane's farm")
    own.to_csv("Jane.csv", index=False)
    own.assign(label="other").to_csv("Jane-corrected.csv", index=False)
    for line in ["learn run --data Jane.csv", "undo run", "learn run --data Jane.csv"]:
        command(line)
    assert "corrected the label of 8" in command("learn run --data Jane-corrected.csv").stdout
    assert "give it once" in command.error("forget run --data Jane.csv --data Jane-corrected.csv")
    assert "forgot 8 rows" in command("forget run --data Jane.csv").stdout  # with its old labels
    assert not any(b"Jane" in content for content in contents("run").values())


def test_a_columns_only_value_goes_with_its_rows(tmp_path):
    frame = people(300).assign(loan=np.where(np.arange(300) < 6, 123456.789, np.nan))
    camels_train.fit(tmp_path, frame, **SMALL)
    camels_train.forget(tmp_path, frame[:6])
    leaves = (leaf for path in tmp_path.rglob("*.pt") for leaf in tree_leaves(torch.load(path)))
    assert not any(isinstance(leaf, float) and abs(leaf - 123456) < 1 for leaf in leaves)


def test_only_rows_from_before_a_column_are_found_whatever_that_holds(tmp_path):
    early, late = (
        people(300),
        people(200, 1).assign(score=np.r_[[np.nan] * 10, np.arange(190) % 17]),
    )
    camels_train.fit(tmp_path, early, **SMALL)
    camels_train.learn(tmp_path, late)
    assert camels_train.forget(tmp_path, late[:10].assign(score=16))["rows"] == 0
    assert camels_train.forget(tmp_path, early[:10].assign(score=16))["rows"] == 10


def test_forgotten_rows_no_longer_set_the_threshold():
    junk = np.random.default_rng(0).normal(size=(700, 128)).astype(np.float32)
    junk /= np.linalg.norm(junk, axis=1, keepdims=True)
    model = Classifier(**SMALL).fit(*rows(0, 1000)).partial_fit(junk[:200], LABELS[:200])
    assert model.is_known(junk[200:]).mean() > 0.3
    assert not model.forget(junk[:200]).is_known(junk[200:]).any()
    assert model.is_known(EMBEDDINGS[1200:]).mean() > 0.88


@pytest.mark.parametrize("form", ["lists", "frame", "paths"])
def test_a_function_that_rounds_by_its_batch_hides_no_row(tmp_path, form):
    def encoder(batch):
        cells = [np.fromfile(p) for p in batch] if form == "paths" else batch
        return np.asarray(cells, float)[:, 10:50] + 1e-5 * len(batch)

    if form == "paths":
        x = again = [str(tmp_path / f"{number}.png") for number in range(100)]
        for path, row in zip(x, X, strict=False):
            row.tofile(path)
    else:
        x, again = (pd.DataFrame(X[:100].astype(kind)) for kind in (int, float))
        x, again = (each if form == "frame" else each.to_numpy().tolist() for each in (x, again))
    model = Classifier(encoder, **SMALL).fit(x, Y[:100]).forget(again[:3])
    assert "forgot 3 rows" in model.notes_[0]


def test_rows_that_have_crowded_out_all_others_are_not_forgotten():
    model = Classifier(half_life=15, **SMALL).fit(*rows(0, 300)).partial_fit(*rows(300, 800))
    with pytest.raises(ValueError, match="the sums have lost them"):
        model.forget(EMBEDDINGS[300:800])


def test_a_number_is_forgotten_without_being_given():
    frame = trips(900)
    fares = frame.pop("fare")
    model = Regressor(**SMALL).fit(frame, fares + 25 * (frame.index >= 700)).forget(frame[700:])
    refit = Regressor(**SMALL).fit(frame[:700], fares[:700])
    assert model.score(frame, fares) > refit.score(frame, fares) - 0.002


def test_faded_and_weighted_rows_leave_at_the_weight_that_they_have():
    weights = np.random.default_rng(0).uniform(0.5, 3, 900)
    model = Classifier(half_life=500, **SMALL)
    for part in (slice(400), slice(400, 900)):
        model.partial_fit(EMBEDDINGS[part], LABELS[part], sample_weight=weights[part])
    mean, _ = model.forget(EMBEDDINGS[200:600]).learner_.network.head.input_moments()
    left = np.r_[:200, 600:900]
    expected = np.average(EMBEDDINGS[left], 0, (weights * 2 ** (np.arange(900) / 500))[left])
    np.testing.assert_allclose(mean, expected, atol=1e-5)


def test_all_rows_are_not_forgotten(tmp_path):
    camels_train.fit(tmp_path, rows(0, 100), **SMALL)
    with pytest.raises(ValueError, match="all the rows"):
        camels_train.forget(tmp_path, rows(0, 100))


def test_an_adapted_encoder_cannot_forget_and_its_frozen_head_can(tmp_path):
    encoder = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32))
    x, y = (X[:600] / 16).astype(np.float32), Y[:600]
    Classifier(encoder, adapt=True, epochs=1, **SMALL).fit(x, y).save(tmp_path)
    before = contents(tmp_path)
    assert any(each.shape[1:] == (64,) and len(each) > 400 for each in stored_tensors(tmp_path))
    with pytest.raises(ValueError, match="--frozen"):
        camels_train.forget(tmp_path, x[:100], model=encoder)
    assert contents(tmp_path) == before

    stage = camels_train.forget(tmp_path, x[:100], model=encoder, frozen=True)
    assert "stored samples were dropped" in repr(stage)
    assert not any(each.shape[1:] == (64,) and len(each) > 48 for each in stored_tensors(tmp_path))
    refit, model = Classifier(encoder, **SMALL), Classifier.load(tmp_path, encoder=encoder)
    queries = (X[1200:] / 16).astype(np.float32)
    assert np.mean(model.predict(queries) == refit.fit(x[100:], y[100:]).predict(queries)) >= 0.99
