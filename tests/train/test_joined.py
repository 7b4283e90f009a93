"""Texts and images that are learned together with each other, and with a table's other columns."""

import base64
import json

import numpy as np
import pandas as pd
import pytest
import torch

import camels_train
from camels_train import Classifier
from camels_train.errors import UserError
from support import backbones
from support.published import LABELS, TEXTS, file_of, picture, read, write
from support.servers import serving

SMALL = {"random_features": 192}
CELLS = {
    "text": TEXTS,
    "Review Text": TEXTS,
    "remark": [f"and this is what number {n} had to say" for n in range(24)],
    "title": [f"Day {n}" for n in range(24)],
    "name": [f"Smith, Mr. John{n}" for n in range(24)],
    "price": np.linspace(1, 2, 24),
    "shop": ["north", "south", "east"] * 8,
    "language": ["en"] * 24,
    "split": ["train", "test"] * 12,
    "coarse_label": ["x", "y", "z"] * 8,
    "label_text": [f"all that is about {label}" for label in LABELS],
    "description": [f"this row is one of those about {label}" for label in LABELS],
    "code": [7 if label == "pets" else 3 for label in LABELS],
    "photo": [picture("red")] * 24,
}


@pytest.mark.parametrize(
    ("columns", "flags", "media", "plain"),
    [
        ("title,Review Text,price,shop", {}, "Review Text,title", "price,shop"),
        ("remark,price", {}, "remark", "price"),
        ("photo,title,shop", {}, "photo,title", "shop"),
        ("name,price", {}, "", "price"),
        ("name,price", {"text_columns": "name"}, "name", "price"),
        ("text,language,split,coarse_label,code", {}, "text", ""),
        ("label_text,text", {}, "text", ""),
        ("description,text,code", {"label_column": "code", "ignore_columns": "label"}, "text", ""),
        ("text,coarse_label", {"category_columns": "coarse_label"}, "text", "coarse_label"),
        ("text,remark,price", {"text_column": "remark"}, "remark", ""),
        ("remark,text,price", {"adapt": True}, "text", ""),
        ("text,remark,price", {"ignore_columns": "remark"}, "text", "price"),
    ],
)
def test_which_columns_are_learned_together(columns, flags, media, plain):
    frame = pd.DataFrame({name: CELLS[name] for name in columns.split(",")}).assign(label=LABELS)
    inputs = read(frame, **flags)[1]
    assert (",".join(inputs.media), ",".join(inputs.plain.columns)) == (media, plain)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    return backbones.save_bert(tmp_path_factory.mktemp("bert"))


def tickets(count, seed=0, cities=("Oslo", "Rome")):
    """The label needs both the body and the price. The title says nothing."""
    random = np.random.default_rng(seed)
    bodies, colours = backbones.sentences(["red", "blue"], count, seed=seed)
    titles = backbones.sentences(["green", "grey"], count, seed=seed + 99)[0]
    price = random.choice([10.0, 30.0], count) + random.normal(size=count)
    labels = [f"{c}-{'dear' if p > 20 else 'cheap'}" for c, p in zip(colours, price, strict=True)]
    columns = {
        "title": titles,
        "body": bodies,
        "price": price,
        "city": random.choice(cities, count),
    }
    return pd.DataFrame(columns).assign(label=labels)


def accuracy(model, frame):
    return np.mean(model.predict(frame).labels == frame["label"])


@pytest.mark.integrations
def test_text_and_columns_through_a_runs_whole_life(tmp_path, bert):
    run, first, test = tmp_path / "run", tickets(300), tickets(100, 2)
    first.loc[0, "title"] = None
    stage = camels_train.fit(run, first, backbone=bert, **SMALL)
    before = stage.model.predict(test).confidence
    assert accuracy(stage.model, test) > 0.95
    assert list(stage["part_weights"]) == ["body", "title", "the other columns"]
    assert bert not in (run / "fit.json").read_text()

    later = tickets(60, 1, ["Bonn"]).assign(age=np.linspace(20, 30, 60))
    model = camels_train.learn(run, pd.concat([first[-30:], later])).model
    assert (model.network.head.rows, model.inputs.columns[-1]) == (360, "age")
    assert min(camels_train.evaluate(run, test)["scores"]) > 0.95
    assert torch.equal(camels_train.undo(run).model.predict(test).confidence, before)
    with pytest.raises(
        UserError, match=r"takes a table with the columns body, title.*--text-column"
    ):
        model.predict(["red1 red2"])

    later = later.drop(columns="age").iloc[:, ::-1]
    camels_train.fit(tmp_path / "other", later, backbone=bert, **SMALL)
    merged = camels_train.merge(tmp_path / "merged", [run, tmp_path / "other"]).model
    assert accuracy(merged, test) > 0.95
    left = camels_train.forget(tmp_path / "merged", later.drop(columns="label"))
    assert (left["rows"], left.model.inputs.kinds["city"]["values"].count("Bonn")) == (60, 0)
    assert accuracy(left.model, test) > 0.95


@pytest.mark.integrations
def test_two_texts_in_stages_are_one_fit_and_forget_exactly(bert):
    from sentence_transformers import SentenceTransformer

    frame, encoder = tickets(240), SentenceTransformer(bert)
    x, y = frame[["title", "body"]], frame["label"].str[:3]
    whole = Classifier(encoder, **SMALL).fit(x[:200], y[:200])
    staged = Classifier(encoder, **SMALL).fit(x[:90], y[:90]).partial_fit(x[90:], y[90:])
    own, theirs = (each.learner_.network.head for each in (whole, staged.forget(x[200:])))
    assert own.part_weights == pytest.approx(theirs.part_weights, rel=1e-3)
    assert own.part_weights[1] < own.part_weights[0] / 10
    solved = [each.state_dict()["solved.weights"] for each in (own, theirs)]
    torch.testing.assert_close(*solved, atol=1e-3, rtol=0)


@pytest.mark.integrations
def test_images_text_and_columns_with_tags_are_served_and_exported(tmp_path, bert):
    from serve_onnx import serve

    frame, run = tickets(120).drop(columns="title"), tmp_path / "run"
    colours = np.random.default_rng(5).choice(["yellow", "purple"], 120).tolist()
    files = [file_of(picture(colour, number)) for number, colour in enumerate(colours)]
    frame["photo"] = [write(tmp_path / f"{n}.png", each).name for n, each in enumerate(files)]
    frame["label"] = [f"{label}-{c}" for label, c in zip(frame["label"], colours, strict=True)]
    frame.loc[1, "photo"] = frame.loc[2, "body"] = None
    frame.to_csv(path := tmp_path / "data.csv", index=False)
    resnet = backbones.save_timm(tmp_path / "resnet")
    encoders = {"backbone": resnet, "text_backbone": bert, "image_size": 32}
    assert camels_train.fit(run, path, tag_separator="-", **encoders, **SMALL)["rows"] == 120
    assert str(tmp_path.parent) not in (run / "fit.json").read_text()
    assert camels_train.evaluate(run, path)["scores"][0] > 0.95

    found = camels_train.load(run).predict(path)
    served = serve(str(camels_train.export(run)), [str(path)])[1]
    np.testing.assert_allclose(served, found.probabilities, atol=2e-3)

    record = json.loads(
        frame.drop(columns="label")[:1].to_json(orient="records", double_precision=15)
    )
    with serving(run) as client:
        named = [record[0] | {"photo": str(tmp_path / "0.png")}]
        assert "no path or URL is opened" in client.refused(422, "/predict", inputs=named)
        sent = [record[0] | {"photo": base64.b64encode(files[0]).decode()}]
        assert client.answers(sent, "labels") == found.labels[:1]
        assert client.ok("/forget", inputs=sent)["record"]["rows"] == 1
