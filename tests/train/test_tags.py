"""Labels that are lists: how they are read, learned, changed and answered."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_score

import camels_train
from camels_train import Classifier, Tagger
from camels_train.errors import UserError
from support.fitted_runs import SMALL
from support.published import class_label, read, save_parquet, write
from support.servers import serving

NAMES = ["big", "=red()", "hot", "new"]


def rows(count, seed=0, tags=4):
    """Each column's sign says whether a row has one tag."""
    x = np.random.default_rng(seed).normal(size=(count, 4))
    x[:, tags:] = -np.abs(x[:, tags:])
    lists = [[name for name, value in zip(NAMES, row, strict=True) if value > 0.3] for row in x]
    return pd.DataFrame(x, columns=list("abcd")).assign(label=lists)


def embeddings(count, seed=0, tags=4):
    """Unit rows, for which stages are exact."""
    frame = rows(count, seed, tags)
    x = np.pad(frame.iloc[:, :4], ((0, 0), (0, 124)), constant_values=0.2)
    return x / np.linalg.norm(x, axis=1, keepdims=True), frame["label"].tolist()


def marks(lists, names=NAMES):
    return np.array([[name in each for name in names] for each in lists])


def assert_same_sums(first, second):
    order = [second.classes.index(name) for name in first.classes]
    own, theirs = (each.network.head.state_dict() for each in (first, second))
    assert len(order) == len(second.classes)
    for key in ("sums.cross", "sums.sizes"):
        torch.testing.assert_close(own[key], theirs[key][..., order], atol=1e-3, rtol=1e-4)


LISTS = [["a b", "c"], [], ["c"], ["it's, é", "a b"]]


@pytest.mark.parametrize(
    "form", ["jsonl", "parquet", "numbers", "printed", "numpy", "json", "bars"]
)
def test_each_way_to_write_a_list(tmp_path, form):
    frame, flags = pd.DataFrame({"x": [0.5, 1.5, 2.5, 3.5], "label": LISTS}), {}
    path = tmp_path / "data"
    if form == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif form == "parquet":
        frame.to_parquet(path)
    elif form == "numbers":
        feature = {"feature": class_label(["c", "a b", "it's, é"]), "_type": "List"}
        save_parquet(path, {"x": frame["x"], "label": [[1, 0], [], [0], [2, 1]]}, label=feature)
    else:
        as_text = {"printed": str, "numpy": np.array, "json": json.dumps, "bars": " | ".join}[form]
        frame.assign(label=[str(as_text(each)) for each in LISTS]).to_csv(path, index=False)
        flags = {"tag_separator": "|"} if form == "bars" else {}
    run = tmp_path / "run"
    assert camels_train.fit(run, path, **flags, **SMALL)["rows"] == 4
    found = read(path, **flags, target="tags")[0].train.y.of_each_sample()
    assert list(map(set, found)) == list(map(set, LISTS))
    assert camels_train.load(run).classes == ["a b", "c", "it's, é"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[0, 1, 1], [1, 0, 0]], [["1", "2"], ["0"]]),
        ([[0, 1, 1], [], [1, 0, 0]], [["1", "2"], [], ["0"]]),
        ([[False, True]], [["1"]]),
        (["['a', 'b']", "c", "none"], [["a", "b"], ["c"]]),
        ([[0, 1], [7.0], None], [["0", "1"], ["7"]]),
        (["[3 10]", "[4]"], [["3", "10"], ["4"]]),
        (["[a b, c]", "[np.str_('d')]"], [["a b", "c"], ["d"]]),
        ([["a", "a", None], "b"], [["a"], ["b"]]),
        ([["a", "a"], ["b"], ["b"]] * 4, [["a"], ["b"], ["b"]] * 4),
    ],
)
def test_marks_numbers_and_odd_entries(cells, expected):
    frame = pd.DataFrame({"x": np.arange(len(cells)) + 0.5, "label": cells})
    assert read(frame, target="tags")[0].train.y.of_each_sample() == expected


def test_a_later_row_is_not_misread():
    x = np.random.default_rng(0).normal(size=(60, 2))
    model = Tagger(**SMALL).fit(x[1:], x[1:] > 0)
    sizes = model.learner_.network.head.class_sizes
    with pytest.raises(UserError, match="may mark one of two tags, or number both"):
        model.partial_fit(x[:1], [[0, 1]])
    model.partial_fit(x[:1], np.array([[0, 1]]))
    assert model.learner_.network.head.class_sizes == [sizes[0], sizes[1] + 1]


def test_ranges_are_classes_and_a_blank_column_has_no_labels():
    frame = pd.DataFrame({"x": [0.5, 1.5], "label": ["[0, 10]", "[11, 20]"]})
    assert read(frame)[0].train.y.names == ["[0, 10]", "[11, 20]"]
    with pytest.raises(UserError, match="has no values"):
        read(frame.assign(label=None), target="tags", tag_separator="|")
    with pytest.raises(UserError, match="--tag-separator"):
        read(frame.assign(label=["x|all", "x|y|all"]))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["scab", "rust", "scab rust"], "--tag-separator ' '"),
        (["1", "2", "3", "1,3", "1,2"], "--tag-separator ','"),
        (["[{'id': 0}]", "[]"], "not a list, an object"),
        ([[0, 0.66], [1, 0]], "or a fraction"),
        ([["O", "B-PER", "O"], ["O", "O"], ["B-LOC"]] * 4, "a label for each token or place"),
        ([["no", "yes", "no"], ["yes", "yes", "no"]] * 5, "a label for each token or place"),
    ],
)
def test_labels_that_may_or_may_not_be_tags(tmp_path, cells, message):
    frame = pd.DataFrame({"x": np.arange(len(cells)) + 0.5, "label": cells})
    with pytest.raises(UserError, match=message):
        camels_train.fit(tmp_path, frame, **SMALL)


def test_a_column_of_marks_for_each_tag(tmp_path):
    frame, run = rows(100), tmp_path / "run"
    wide = frame.drop(columns="label").join(pd.DataFrame(1 * marks(frame["label"]), columns=NAMES))
    with pytest.raises(UserError, match=r"name them all: big,=red\(\),hot"):
        camels_train.fit(run, wide, **SMALL)
    model = camels_train.fit(run, wide, label_column=",".join(NAMES), **SMALL).model
    assert_same_sums(model, camels_train.fit(tmp_path / "lists", frame, **SMALL).model)
    assert model.predict(wide).labels == model.predict(wide[list("abcd")]).labels
    assert camels_train.evaluate(run, wide)["scores"][0] > 0.9


def test_several_labels_on_a_line_of_fasttext(tmp_path):
    path = write(tmp_path / "a.txt", "__label__a __label__b my dog\n__label__b soup\n")
    part = read(path, target="tags")[0].train
    assert (part.texts, part.y.of_each_sample()) == (["my dog", "soup"], [["a", "b"], ["b"]])


def test_a_list_never_becomes_a_class(tmp_path):
    run, frame = tmp_path / "run", rows(40)
    joined = frame.assign(label=frame["label"].map("|".join))
    with pytest.raises(UserError, match=r"--tag-separator '\|'.*--target classes"):
        camels_train.fit(run, joined, **SMALL)
    camels_train.fit(run, joined, target="classes", **SMALL)
    with pytest.raises(UserError, match="holds lists of tags"):
        camels_train.learn(run, frame)
    with pytest.raises(UserError, match="holds lists of tags"):
        camels_train.train(frame)
    with pytest.raises(UserError, match="A Tagger learns"):
        Classifier().fit(frame.iloc[:, :4], frame["label"])
    with pytest.raises(UserError, match="not a list, an object"):
        camels_train.fit(tmp_path / "other", frame.assign(label=[[["a"]]] * 40))


def test_new_tags_in_a_later_stage_are_predicted_and_evaluated(command):
    first, second, test = rows(400, tags=3), rows(400, 1), rows(200, 2)
    for name, frame in [("first", first), ("test", test)]:
        frame.to_json(f"{name}.jsonl", orient="records", lines=True)
    second.assign(label=second["label"].map(";".join)).to_csv("second.csv", index=False)
    assert "micro F1" in command("fit run --data first.jsonl --random-features 128").output
    assert "--tag-separator ';'" in command.error("learn run --data second.csv")
    assert "New tags: new." in command("learn run --data second.csv --tag-separator ;").output

    model = camels_train.load("run")
    found = model.predict(test)
    given, truth = (marks(each, model.classes) for each in (found.labels, test["label"]))
    assert (given == (found.probabilities >= model.target.threshold).numpy()).all()
    scores = camels_train.evaluate("run", "test.jsonl")
    assert scores["scores"][1] == pytest.approx(f1_score(truth, given, average="micro"))
    assert scores["scores"][1] > 0.9
    assert scores["macro_scores"][1] == pytest.approx(f1_score(truth, given, average="macro"))
    each = [tag["scores"][1] for tag in scores["classes"]]
    assert each == pytest.approx(f1_score(truth, given, average=None))
    assert scores["classes"][3]["scores"][0] is None
    assert "macro F1" in command("evaluate run test.jsonl").output
    assert command("report run").exit_code == 0

    result = command("predict run test.jsonl")
    table = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [json.loads(row["tags"]) for row in table] == found.labels
    assert abs(float(table[0]["probability_new"]) - found.probabilities[0, 3]) < 1e-4
    assert f"{scores['scores'][1]:.2%}" in result.stderr
    rejected = model.predict(test.assign(a=50.0), reject=0.05)
    assert not any(rejected.labels)
    assert rejected.probabilities.isnan().all()


def test_stages_merging_forgetting_and_correcting_give_the_sums_of_one_fit(tmp_path):
    def fit(name, x, y):
        return camels_train.fit(tmp_path / name, (x, y), **SMALL).model

    (x, y), (later_x, later_y) = embeddings(100, tags=2), embeddings(100, 1)
    first, whole = fit("run", x, y), fit("whole", np.r_[x, later_x], y + later_y)
    fit("later", later_x, later_y)
    runs = [tmp_path / "run", tmp_path / "later"]
    assert_same_sums(camels_train.merge(tmp_path / "merged", runs).model, whole)
    assert_same_sums(camels_train.learn(runs[0], (later_x, later_y)).model, whole)
    undone = camels_train.undo(runs[0]).model
    assert torch.equal(undone.predict(x).probabilities, first.predict(x).probabilities)
    assert undone.target == first.target

    forgotten = camels_train.forget(tmp_path / "merged", later_x).model
    assert_same_sums(forgotten, first)
    assert len(forgotten.target.sets) == len(first.target.sets)  # no trace of the others
    mended = [["hot", *each] for each in y[:5]]
    corrected = camels_train.learn(runs[0], (x[:10], mended + y[5:10]))
    assert (corrected["corrected_rows"], corrected["known_rows"]) == (5, 5)
    assert_same_sums(corrected.model, fit("right", x, mended + y[5:]))


def test_retiring_and_renaming_a_tag(tmp_path):
    run, (x, y) = tmp_path / "run", embeddings(150)
    camels_train.fit(run, (x[:100], y[:100]), **SMALL)
    with pytest.raises(UserError, match="cannot be joined"):
        camels_train.rename(run, "big", "hot")
    camels_train.rename(run, "big", "large")
    camels_train.forget(run, class_name="hot")
    assert camels_train.learn(run, (x[50:], y[50:]))["rows"] == 50
    left = camels_train.forget(run, (x[:20], y[:20])).model
    today = [[tag.replace("big", "large") for tag in each if tag != "hot"] for each in y]
    assert_same_sums(left, camels_train.fit(tmp_path / "b", (x[20:], today[20:]), **SMALL).model)
    assert camels_train.evaluate(run, (x, y))["dropped"] == {"hot": marks(y, ["hot"]).sum()}


def test_the_estimator(tmp_path):
    train, test = rows(400), rows(100, 1)
    model = Tagger(**SMALL).fit(train.iloc[:, :4], train["label"])
    found = model.predict(test.iloc[:, :4])
    assert (marks(found, model.classes_) == (model.predict_proba(test) >= model.threshold_)).all()
    expected = f1_score(marks(test["label"]), marks(found), average="micro")
    assert model.score(test, test["label"]) == pytest.approx(expected)
    assert expected > 0.9
    named = pd.DataFrame(marks(train["label"]), columns=NAMES)
    assert Tagger(**SMALL).fit(train.iloc[:, :4], named).predict(test) == found
    assert cross_val_score(Tagger(**SMALL), train.iloc[:, :4], train["label"], cv=2).min() > 0.8
    model.save(tmp_path)
    assert Tagger.load(tmp_path).predict(test) == found
    with pytest.raises(UserError, match=r"Use Tagger\.load"):
        Classifier.load(tmp_path)
    numbered = Tagger(**SMALL).fit(train.iloc[:, :4].to_numpy(), marks(train["label"]).astype(int))
    assert numbered.predict([[3, -3, -3, 3]]) == [[0, 3]]


def test_a_server_answers_and_learns_tags(tmp_path):
    model = camels_train.fit(tmp_path, rows(200), **SMALL).model
    probes = rows(5, 1)
    records = json.loads(probes.to_json(orient="records", double_precision=15))
    with serving(tmp_path) as client:
        assert client.get("/model").json()["tag_threshold"] == model.target.threshold
        assert client.answers(records, "labels") == model.predict(probes).labels
        assert set(client.answers(records, "probabilities")[0]) == set(NAMES)
        assert client.ok("/learn", inputs=records)["record"]["rows"] == 5
        del records[0]["label"]
        changed = client.ok("/learn", inputs=records[:1], labels=[["odd", "big"]])["record"]
        assert (changed["corrected_rows"], changed["new_classes"]) == (1, ["odd"])
        client.refused(422, "/learn", inputs=records[:1], labels=[[["nested"]]])
