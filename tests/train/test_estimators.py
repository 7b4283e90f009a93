"""`Classifier` and `Regressor` on numbers, and with the user's own encoder."""

import json
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

import camels_train
from camels_ext.head import RidgeHead
from camels_train import Classifier, Regressor
from support.fitted_runs import NAMES, SMALL, TEST, TRAIN, X, Y, digits, trips

# These two compare at 1e-7, which is the size of float32's rounding. Whether they pass depends on
# the processor, so `test_a_rows_answer_does_not_depend_on_its_batch` stands in for them.
EXCEPTIONS = dict.fromkeys(
    ["check_methods_subset_invariance", "check_methods_sample_order_invariance"], "float32"
)
# A row is held out or not as a whole, and its repeats one by one, so the penalties differ.
EXCEPTIONS["check_sample_weight_equivalence_on_dense_data"] = "a weight is no count of rows"


@parametrize_with_checks(
    [Classifier(random_features=32), Regressor(random_features=32)],
    expected_failed_checks=lambda _: EXCEPTIONS,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("kind", "method"), [(Classifier, "predict_proba"), (Regressor, "predict")]
)
def test_a_rows_answer_does_not_depend_on_its_batch(kind, method):
    answer, x = getattr(kind(**SMALL).fit(X[TRAIN], Y[TRAIN]), method), X[TEST][:20]
    np.testing.assert_allclose(
        np.concatenate([answer(row[None]) for row in x]), answer(x), atol=1e-4
    )
    np.testing.assert_allclose(answer(x[::-1])[::-1], answer(x), atol=1e-4)


def of(classes, rows=TRAIN):
    chosen = np.isin(Y[rows], classes)
    return X[rows][chosen], Y[rows][chosen]


@pytest.fixture(scope="module")
def fitted():
    return Classifier(**SMALL).fit(*of([4, 7, 9])).partial_fit(*of([0, 1]))


def test_new_classes_come_undeclared_and_are_kept_sorted(fitted):
    x, y = of([0, 1, 4, 7, 9], TEST)
    probabilities = fitted.predict_proba(x)
    assert fitted.classes_.tolist() == [0, 1, 4, 7, 9]
    assert fitted.predict(x).tolist() == fitted.classes_[probabilities.argmax(axis=1)].tolist()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert fitted.score(x, y) > 0.9


def test_it_answers_as_the_commands_do(tmp_path):
    first, later, test = digits(range(4)), digits([4, 5]), digits(range(6), TEST)
    camels_train.fit(tmp_path, first, **SMALL)
    expected = camels_train.learn(tmp_path, later).model.predict(test)
    model = Classifier(**SMALL)
    for stage in (first, later):
        model.partial_fit(stage.drop(columns="label"), stage["label"])
    assert model.predict(test).tolist() == expected.labels
    np.testing.assert_allclose(
        model.predict_proba(test).max(axis=1), expected.confidence, atol=1e-5
    )


@pytest.mark.parametrize(
    "classes",
    [[3, -1], [10, 9], [2.0, 1.0], [True, False], ["007", "7"], ["1", "2"], ["None", " nan"]],
)
def test_labels_come_back_as_they_were_given(tmp_path, classes):
    x, y = of([0, 1])
    labels = np.array(classes)[y]
    Classifier(**SMALL).fit(x, pd.Series(labels.tolist())).save(tmp_path)
    predicted = Classifier.load(tmp_path).predict(x)
    assert predicted.dtype.kind == labels.dtype.kind
    assert predicted.tolist() == labels.tolist()


def test_fit_starts_anew_and_a_clone_has_learned_nothing(fitted):
    assert pickle.loads(pickle.dumps(fitted)).fit(X[:50, :9], Y[:50] % 2).classes_.tolist() == [
        0,
        1,
    ]
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)


def test_a_pickled_copy_learns_on_alike(fitted):
    copies = [pickle.loads(pickle.dumps(fitted)).partial_fit(*of([2])) for _ in range(2)]
    np.testing.assert_array_equal(*(each.predict_proba(X[TEST]) for each in copies))
    assert len(fitted.classes_) == 5


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:3], [1, 2], "inconsistent numbers of samples"),
        (X[:2, :5], [1, 2], "5 features"),
        (X[:2], [0.5, 1], "continuous"),
        (X[:2], ["a", None], r"y\[1\] is missing"),
        (X[:2], ["a", np.nan], r"y\[1\] is missing"),
        (X[:2] * 1e39, [11, 12], "not finite in float32"),
        ("data.csv", [1], "Put a single one in a list"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(fitted, x, y, message):
    before = fitted.predict_proba(X[TEST])
    with pytest.raises(ValueError, match=message):
        fitted.partial_fit(x, y)
    with pytest.raises(ValueError, match="inconsistent"):
        fitted.fit(X[:3, :5], [1, 2])
    np.testing.assert_array_equal(fitted.predict_proba(X[TEST]), before)


def test_an_embedding_that_overflows_is_named():
    model = Classifier(lambda rows: rows, **SMALL).fit(*of([0, 1]))
    with pytest.raises(ValueError, match="too far from the range"):
        model.partial_fit(X[:2] * 1e36, [11, 12])


def test_it_works_in_pipelines_and_searches():
    pipeline = make_pipeline(PCA(20), Classifier(**SMALL))
    assert cross_val_score(pipeline, X, NAMES[Y], cv=3).min() > 0.8
    search = GridSearchCV(Classifier(), {"random_features": [2, 256]}, cv=2, scoring="neg_log_loss")
    assert search.fit(X[:600, :20], Y[:600]).best_params_ == {"random_features": 256}
    frame = trips(300).dropna()
    chosen = make_column_transformer(("passthrough", ["city", "km"]))
    assert (
        cross_val_score(make_pipeline(chosen, Regressor(**SMALL)), frame, frame["fare"]).min() > 0.6
    )


def test_no_column_of_a_frame_is_taken_for_the_label_or_dropped_in_silence():
    y = np.arange(200) % 4
    frame = pd.DataFrame({"label": y % 2, "task": y // 2, "id": np.arange(200)})
    with pytest.warns(UserWarning, match=r"Left out \(row numbers.*: id$"):
        model = Classifier(**SMALL).fit(frame, y)
    assert model.score(frame[["task", "label"]], y) == 1
    assert model.feature_names_in_.tolist() == ["label", "task", "id"]


def test_the_commands_open_what_was_saved_and_it_loads_what_they_learned(command):
    frame, later = trips(300), trips(100, ("Bern",), 1)
    model = Regressor(**SMALL).fit(frame.drop(columns="fare"), frame["fare"])
    model.save("run")
    np.testing.assert_allclose(camels_train.load("run").predict(frame).values, model.predict(frame))
    later.to_csv("later.csv", index=False)
    for line in ("learn run --data later.csv", "evaluate run later.csv", "report run"):
        assert command(line).exit_code == 0
    loaded = Regressor.load("run")
    assert loaded.get_params() == model.get_params()
    model.partial_fit(later.drop(columns="fare"), later["fare"])
    np.testing.assert_allclose(loaded.predict(later), model.predict(later), rtol=1e-5)
    with pytest.raises(ValueError, match=r"Use Regressor\.load"):
        Classifier.load("run")


def test_saving_adds_a_stage_to_its_own_run_and_replaces_no_other(tmp_path, fitted):
    def stages():
        found = json.loads((tmp_path / "fit.json").read_text())["stages"]
        return [(stage["stage"], stage["new_classes"]) for stage in found]

    fitted.save(tmp_path)
    fitted.save(tmp_path)
    assert stages() == [(1, ["4", "7", "9", "0", "1"])]
    Classifier.load(tmp_path).partial_fit(*of([2])).partial_fit(*of([3])).save(tmp_path)
    assert stages()[1:] == [(2, ["2", "3"])]
    assert len(camels_train.evaluate(tmp_path, (X, Y))["scores"]) == 2
    with pytest.raises(ValueError, match="Stage 2 has learned this data already"):
        camels_train.learn(tmp_path, of([2]))
    with pytest.raises(ValueError, match="already holds a run"):
        fitted.save(tmp_path)  # which would lose the second stage
    fitted.save(tmp_path, overwrite=True)
    assert len(stages()) == 1


def letter_counts(texts):
    return [[text.count(letter) for letter in "abcdef"] for text in texts]


def test_a_function_encodes_anything_and_must_be_given_again(command):
    texts, y = ["abba", "baba c", "deed", "feed"] * 30, ["ab", "ab", "de", "de"] * 30
    model = Classifier(letter_counts, **SMALL).fit(texts, y).partial_fit(["cc"] * 60, ["c"] * 60)
    assert pickle.loads(pickle.dumps(model)).predict(["ccc", "ab"]).tolist() == ["c", "ab"]
    model.save("run")
    assert Classifier.load("run", encoder=letter_counts).predict(["edde"]).tolist() == ["de"]
    assert camels_train.load("run", model=letter_counts).predict(["edde"]).labels == ["de"]
    assert camels_train.evaluate("run", (texts, y), model=letter_counts)["scores"] == [1]
    assert command("report run").exit_code == 0
    assert "letter_counts) came from Python" in command.error("predict run run/fit.json")
    with pytest.raises(ValueError, match="a row for each of its 64 inputs"):
        Classifier(lambda texts: np.ones(3), **SMALL).fit(texts, y)


def test_a_module_adapts_as_a_copy_and_its_weights_are_saved(tmp_path):
    def make():
        return nn.Sequential(
            nn.Flatten(), nn.Linear(64, 32), nn.Dropout(), nn.ReLU(), nn.Linear(32, 6)
        )

    torch.manual_seed(0)
    module, images = make(), X.reshape(-1, 1, 8, 8) / 16
    weights = module[1].weight.clone()
    frozen, adapted = (
        Classifier(module, adapt=adapt, epochs=10, **SMALL) for adapt in (False, True)
    )
    for model in (frozen, adapted):
        for is_late in (False, True):
            chosen = (Y[TRAIN] >= 5) == is_late
            model.partial_fit(images[TRAIN][chosen], Y[TRAIN][chosen])
    assert adapted.score(images[TEST], Y[TEST]) > frozen.score(images[TEST], Y[TEST]) + 0.05
    assert module.training
    assert torch.equal(module[1].weight, weights)
    adapted.save(tmp_path)
    for copy in (Classifier.load(tmp_path, encoder=make()), pickle.loads(pickle.dumps(adapted))):
        np.testing.assert_array_equal(copy.predict_proba(images), adapted.predict_proba(images))
        assert copy.partial_fit(images[:200], Y[:200]).learner_.history[-1]["encoder_moved"]


def test_a_module_gets_a_frame_of_numbers_as_a_tensor():
    module = nn.Linear(64, 32)
    from_frame = Classifier(module, **SMALL).fit(pd.DataFrame(X), Y).embed(pd.DataFrame(X))
    np.testing.assert_array_equal(from_frame, Classifier(module, **SMALL).fit(X, Y).embed(X))


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [([False, True], "boolean"), ([False, True], "category"), ([2**55, 2**55 + 1], "Int64")],
)
def test_pandas_own_types_name_the_same_classes(classes, dtype):
    x, y = of([0, 1])
    labels = np.array(classes)[y]
    model = Classifier(**SMALL).fit(x, pd.Series(labels, dtype=dtype)).partial_fit(x, labels)
    assert model.classes_.dtype == labels.dtype
    assert model.classes_.tolist() == classes


def test_an_interrupted_call_leaves_no_rows_behind(fitted):
    whole, interrupted = (pickle.loads(pickle.dumps(fitted)) for _ in range(2))
    with (
        mock.patch.object(RidgeHead, "solve", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        interrupted.partial_fit(*of([2]))
    answers = (each.partial_fit(*of([3])).predict_proba(X[TEST]) for each in (whole, interrupted))
    np.testing.assert_array_equal(*answers)


def test_a_function_takes_rows_of_any_form_and_cannot_change_them():
    def halved(x):
        x /= 2
        return x

    x = X.copy()
    Classifier(halved, **SMALL).fit(x, Y)
    np.testing.assert_array_equal(x, X)
    by_number = Classifier(lambda rows: X[rows], **SMALL).fit(np.arange(1200), Y[TRAIN])
    assert by_number.score(np.arange(1200, len(Y)), Y[TEST]) > 0.9
    ragged = Classifier(lambda rows: [[len(row), 2] for row in rows], **SMALL)
    assert ragged.fit([[7], [7, 7, 7]] * 50, [0, 1] * 50).predict([[1, 2, 3]]).tolist() == [1]


def test_replacing_a_run_names_the_export_that_is_left_of_it(tmp_path, fitted):
    fitted.save(tmp_path)
    (tmp_path / "model.onnx").touch()
    with pytest.warns(UserWarning, match="model.onnx is of the run that was replaced"):
        Classifier(**SMALL).fit(*of([0, 1])).save(tmp_path, overwrite=True)


@pytest.mark.parametrize("is_first", [True, False])
def test_an_encoder_that_diverges_is_named_and_changes_nothing(is_first):
    module = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16))
    model = Classifier(module, adapt=True, epochs=1, **SMALL)
    before = None if is_first else model.fit(*of([0, 1])).predict_proba(X)
    with pytest.raises(ValueError, match="diverged"):
        model.set_params(lr=1e30).partial_fit(*of([2, 3]))
    assert hasattr(model, "classes_") != is_first
    if not is_first:
        np.testing.assert_array_equal(model.predict_proba(X), before)
