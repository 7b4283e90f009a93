"""`known` and --reject, from Python and from the command."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import camels_train
from camels_train.predictor import Predictor
from support.fitted_runs import NAMES, SMALL, digits, trips

ROWS = digits(range(10), slice(None)).sample(frac=1, random_state=0)
LEARNED, LATER = ROWS[:1200][lambda rows: rows["label"].isin(NAMES[:6])], ROWS[1200:]
IS_FAMILIAR = LATER["label"].isin(NAMES[:6]).to_numpy()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return camels_train.fit(tmp_path_factory.mktemp("run"), LEARNED, **SMALL).folder


def table_of(result):
    return pd.read_csv(io.StringIO(result.stdout), dtype={"label": str})


def test_rejecting_empties_the_least_known_and_changes_no_other_answer(run):
    model = camels_train.load(run)
    usual, found = model.predict(LATER), model.predict(LATER, reject=0.1)
    is_rejected = (usual.known < model.known_threshold(0.1)).numpy()
    assert is_rejected[IS_FAMILIAR].mean() == pytest.approx(0.1, abs=0.06)
    assert is_rejected[~IS_FAMILIAR].mean() > 0.7
    assert found.labels == np.where(is_rejected, "", usual.labels).tolist()
    np.testing.assert_array_equal(found.confidence, np.where(is_rejected, np.nan, usual.confidence))
    ranking = model.top_k(LATER, 2, reject=0.1)
    assert [row == ["", ""] for row in ranking.labels] == is_rejected.tolist()
    assert ranking.confidence.isnan().tolist() == [[each, each] for each in is_rejected]
    assert torch.equal(found.known, usual.known)
    assert torch.equal(ranking.known, usual.known)


def test_answers_are_still_tuples_of_three_and_copies_keep_known(run):
    model = camels_train.load(run)
    for found in (model.predict(LATER[:3]), model.top_k(LATER[:3], 2)):
        labels, _, _ = found
        assert list(found._asdict()) == ["labels", "confidence", "embeddings"]
        for copied in (pickle.loads(pickle.dumps(found)), copy.deepcopy(found)):
            assert (type(copied), copied.labels) == (type(found), labels)
            assert torch.equal(copied.known, found.known)


def test_the_command_writes_what_python_gives_and_scores_the_answered(run, command):
    LATER.to_csv("later.csv", index=False)
    expected = camels_train.load(run).predict(LATER, reject=0.1)
    result = command(f"predict {run} later.csv --reject 0.1 --top-k 2")
    table, is_rejected = table_of(result), np.array(expected.labels) == ""
    assert list(table) == ["input", "label", "confidence", "label_2", "confidence_2", "known"]
    assert table.iloc[:, 1:5].isna().to_numpy().tolist() == [[each] * 4 for each in is_rejected]
    np.testing.assert_allclose(table["known"], expected.known, atol=1e-4)
    right = (LATER["label"] == expected.labels)[~is_rejected]
    assert f"Rejected: {is_rejected.sum()} of {len(LATER)} inputs" in result.stderr
    assert (
        f"{len(right)} labelled inputs that were answered, of 597: {right.mean():.2%}"
        in result.stderr
    )
    others = is_rejected[~IS_FAMILIAR]
    assert f"no class of the model: {others.sum()} of {len(others)}" in result.stderr

    LATER[is_rejected].to_csv("odd.csv", index=False)
    assert "was rejected: no accuracy" in command(f"predict {run} odd.csv --reject 0.1").stderr


def test_a_number_is_rejected_too_and_its_error_is_shown(command):
    model = camels_train.fit("run", trips(400), label_column="fare", **SMALL).model
    later = trips(100, seed=1)
    later.loc[:9, "km"] = 500
    later.to_csv("later.csv", index=False)
    errors = (model.predict(later).values.numpy() - later["fare"]).abs()
    result = command("predict run later.csv")
    assert list(table_of(result)) == ["input", "value", "known"]
    shown = result.stderr.partition("Mean absolute error on the 100 labelled inputs: ")[2]
    assert float(shown) == pytest.approx(errors.mean(), rel=1e-3)

    values, _ = model.predict(later, reject=0.05)
    assert values[:10].isnan().all()
    assert values[10:].isnan().sum() < 20
    result = command("predict run later.csv --reject 0.05")
    np.testing.assert_allclose(table_of(result)["value"], values)
    shown = result.stderr.partition("that were answered, of 100: ")[2]
    assert float(shown) == pytest.approx(errors[~values.isnan().numpy()].mean(), rel=1e-3)


@pytest.mark.parametrize("rate", [0, 1, 5, -0.1, "5%", "nan", True])
def test_a_bad_rate_is_refused_before_anything_is_read(run, command, monkeypatch, rate):
    monkeypatch.delattr(Predictor, "read_query")
    assert "0.05 for 5%" in command.error(f"predict {run} . --reject {rate}")
    with pytest.raises(ValueError, match=f"--reject must be .*, got {rate}"):
        camels_train.load(run).top_k(LATER, 2, reject=rate)


def test_a_run_that_cannot_reject_says_so_before_anything_is_read(command, monkeypatch):
    few = camels_train.fit("few", LEARNED[:30], **SMALL).model
    trained = camels_train.train(LEARNED[:100], out="trained", tasks=1, epochs=1).model
    assert few.predict(LATER).known.shape == (len(LATER),)
    assert trained.predict(LATER).known is None
    monkeypatch.delattr(Predictor, "read_query")
    assert "needs 20 held-out rows" in command.error("predict few . --reject 0.1")
    assert "for a run of `camels fit`" in command.error("predict trained . --reject 0.1")
    assert "for a run of `camels fit`" in command.error("evaluate trained . --last 1")
