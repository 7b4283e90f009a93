"""What a table's columns are taken for, and how later files get the same preprocessing."""

import json
import random
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch

import camels_train
from camels_train.data import Prior
from camels_train.data.table import features
from camels_train.errors import UserError
from support.reading import CLEAN, column, load, summary

NOISE = [round(random.Random(row).random(), 3) for row in range(120)]
DAYS = pd.date_range("2024-01-05 13:30", periods=40, freq="2D")


def table(**columns):
    rows = len(next(iter(columns.values())))
    return pd.DataFrame(columns | {"label": (["a", "b"] * rows)[:rows]}).to_csv(index=False)


@pytest.mark.parametrize(
    ("header", "label"),
    [
        ("x,y,z,species", None),
        ("species,x,y,z", None),
        ("z,class,target,species", None),
        ("z,class,species,x", None),
        ("z,w,species,y", "y"),
        ("z,class,w,x", "class"),
        ("x,y,label,species", "label"),
        ("z,w,x, Target ", "Target"),
    ],
)
def test_an_ambiguous_label_is_asked_for(csv, header, label):
    names = header.split(",")
    rows = [["pq"[i % 2] if n == "species" else str(i % 2) for n in names] for i in range(12)]
    text = "\n".join(map(",".join, [names, *rows]))
    if label:
        assert f"Label: {label!r}" in summary(csv(text))
        return
    with pytest.raises(UserError, match=r"may be the label, or a feature\. Give --label-column"):
        csv(text)
    assert csv(text, label_column="Species").class_names == ["p", "q"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rownames", range(1, 121)),
        ("Unnamed: 0", [*range(60), *range(60)]),
        ("PassengerId", random.Random(0).sample(range(10**6), 120)),
        ("userid", random.Random(0).sample(range(10**6), 120)),
        ("X", random.Random(0).sample(range(150), 120)),
        ("customer", range(10**6, 10**6 + 120 * 37, 37)),
        ("pos", range(120)),
        ("pos", range(501, 621)),
        ("pos", range(120, 0, -1)),
        ("ticket", range(1900, 2020)),
        ("day_id", range(120)),
        ("index", [*range(6)] * 20),
        ("Unnamed: 0", [n / 4 for n in range(120)]),
        ("code", [None, *range(5002, 5121)]),
    ],
)
def test_row_numbers_and_ids_are_left_out(csv, name, values):
    text = table(**{name: list(values)}, size=NOISE)
    assert csv(text).inputs.columns == ["size"]
    assert f"keeps one): {name}" in summary(csv(text))
    assert csv(text, number_columns=name).inputs.columns == [name, "size"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("paid", random.Random(0).sample(range(10**6), 120)),
        ("reynolds_number", random.Random(0).sample(range(10**6), 120)),
        ("price", sorted(random.Random(0).sample(range(10**6), 120))),
        ("age", random.Random(0).sample(range(20, 55), 20)),
        ("store_id", [1, 2, 3] * 40),
        ("level_1", NOISE),
        ("year", range(1980, 2020)),
        ("vintage", range(2019, 1979, -1)),
        ("AgeAtEntry", range(90)),
        ("month", range(1, 37)),
        ("week_no", range(1, 53)),
        ("dose (mg)", range(1, 41)),
        ("nitrogen", range(0, 400, 10)),
        ("hardness", range(35, 75)),
        ("offset", range(-20, 20)),
        ("cover", range(100_000, 300_000, 5000)),
        ("Index", NOISE),
        ("NO", random.Random(0).sample(range(900), 40)),
        ("index", random.Random(0).choices(range(12), k=120)),
        ("Unnamed: 0", NOISE),
    ],
)
def test_measurements_are_no_ids(csv, name, values):
    dataset = csv(table(**{name: values}))
    assert dataset.inputs.columns == [name]
    assert ("rises with every row" in summary(dataset)) == (name == "price")


def test_a_wide_category_in_few_rows_is_no_column_of_names(csv):
    dataset = csv(table(city=[f"C{n % 30}" for n in range(40)], who=[f"P{n}" for n in range(40)]))
    assert dataset.inputs.columns == ["city"]


@pytest.mark.parametrize(
    "cells",
    [
        [f"fracture of the left bone number {n % 150}" for n in range(900)],
        [f"firm{n if n % 3 else n % 2}" for n in range(900)],
        ["pool" if n % 100 == 1 else "None" for n in range(2000)],
    ],
    ids=["long names", "a long tail", "mostly None"],
)
def test_values_that_rows_share_make_a_category(csv, cells):
    assert csv(table(kind=cells)).inputs.kinds["kind"]["kind"] == "category"


def test_a_few_readings_with_words_among_them_are_no_names(csv):
    with pytest.raises(UserError, match=r"'<0\.1' is not a number"):
        csv(table(lead=["<0.1", "n.d.", ">9", *NOISE[:12]]))


def test_the_summary_says_what_was_understood(csv):
    text = table(
        size=[None, *NOISE[1:40]],
        paid=["TRUE", "false", "true", "False"] * 10,
        rooms=["1", "2", "3+", "3+"] * 10,
        day=DAYS,
        review=[f"the parcel came {n} days late" for n in range(40)],
        code=[f"K{n}" for n in range(40)],
        nothing=[None] * 40,
    )
    assert summary(csv(text + "1,true,1,,,,,\n")).splitlines()[1:] == [
        "  Label: 'label'",
        "  Numbers (1): size",
        "  Booleans (1): paid",
        "  Categories (1): rooms (3)",
        "  Dates (1): day",
        "  Empty cells: size (1)",
        "  Left out (free text): review",
        "  Left out (names or ids; --category-columns keeps one): code",
        "  Left out (empty): nothing",
        "  Left out: 1 row without a label, the first at line 42.",
        "  Classes (2): a (20), b (20)",
        "  Split: 32 to train on, 8 to test on (a random 20% of each class)",
    ]


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "?", "#DIV/0!", "NaN", "null"])
def test_an_empty_cell_is_the_mean_and_is_marked(csv, gap):
    dataset = csv(table(size=["1", "1", gap, gap, "5", "5"] * 5), time_order=True)
    expected = [[-1, 0]] * 2 + [[0, 1]] * 2 + [[1, 0]] * 2
    assert dataset.inputs.centre == [3]
    assert dataset.train.x[:6].tolist() == expected


def test_the_flags_overrule_a_columns_looks(csv):
    text = table(zone=["01", "1", "2", "01"] * 5, size=["3", "unknown", "5", "unknown"] * 5)
    dataset = csv(text, category_columns="zone", number_columns="size")
    assert sorted(dataset.inputs.kinds["zone"]["values"]) == ["01", "1", "2"]
    assert "Empty cells: size (10)" in summary(dataset)
    with pytest.raises(UserError, match="--ignore-columns names 'typo'"):
        csv(CLEAN, ignore_columns="typo")


def test_names_that_look_like_numbers_and_tasks_in_natural_order(csv):
    rows = [
        f"{i},{i},{i},{name},t{9 + i % 2}" for i in range(4) for name in ("1E2", "100", "EU", "NA")
    ]
    dataset = csv("\n".join(["index,400,500,label,task", *rows]))
    assert dataset.inputs.columns == ["400", "500"]
    assert (dataset.class_names, dataset.task_names) == (["100", "1E2", "EU", "NA"], ["t9", "t10"])


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p"),
        *("%d.%m.%Y %H:%M", "%m/%d/%y %H:%M", "%d %b %Y %H:%M", "%B %d, %Y %H:%M"),
        *("%d-%b-%y %H:%M", "%a, %d %b %Y %H:%M:%S GMT", "%Y-%m-%d 15:30:00.000+02:00"),
    ],
)
def test_dates_in_the_usual_spellings(csv, form):
    seconds = [day.timestamp() for day in DAYS]
    assert column(csv(table(day=DAYS.strftime(form))), "day") == pytest.approx(seconds, abs=1)


def test_an_unclear_date_needs_its_order_once(csv, tmp_path):
    text = table(day=["01/02/2024", "01/02/2024", "01/03/2024", "01/03/2024"])
    with pytest.raises(UserError, match="Give --dates"):
        csv(text)
    for order, days in [("day-first", 29), ("month-first", 1)]:
        first = csv(text, dates=order, time_order=True)
        again = load(tmp_path / "data.CSV", Prior(first.inputs), time_order=True)
        assert np.ptp(column(again, "day")) == pytest.approx(days * 86_400)


def test_a_short_year_may_come_first(csv):
    text = table(day=DAYS.strftime("%y/%m/%d"))
    with pytest.raises(UserError, match="Give --dates"):
        csv(text)
    assert column(csv(text, dates="year-first"), "day")[0] == pytest.approx(
        DAYS[0].floor("D").timestamp(), abs=1
    )


def test_a_second_date_is_a_duration_and_the_week_is_a_circle(csv):
    minutes = [5, 10, 20, 40] * 10
    dataset = csv(table(start=DAYS, end=DAYS + pd.to_timedelta(minutes, "min")), time_order=True)
    assert column(dataset, "end") == pytest.approx([60 * m for m in sorted(minutes)])
    week = dataset.train.x[:, 2:4]  # the starts are all at one time of day, and within one year
    torch.testing.assert_close(week[7:14], week[:7])
    assert len(week[:7].round(decimals=3).unique(dim=0)) == 7


@pytest.mark.parametrize("validation", [0, 0.25])
def test_only_training_rows_are_fitted(csv, validation):
    kept = 12 if validation else 16
    text = table(
        size=[1, 3] * (kept // 2) + [999] * (20 - kept), city=["x"] * kept + ["y"] * (20 - kept)
    )
    dataset = csv(text, time_order=True, validation=validation)
    assert (dataset.inputs.centre[0], dataset.inputs.spread[0]) == (2, 1)
    assert dataset.inputs.kinds["city"]["values"] == ["x"]
    assert dataset.inputs.scaled(dataset.test.x).abs().sum(dim=1).unique().tolist() == [997]
    assert json.loads(json.dumps(asdict(dataset.inputs)))["kinds"] == dataset.inputs.kinds


def test_a_test_file_is_read_as_the_training_file_was(csv, tmp_path):
    test = pd.DataFrame({"LABEL": ["b", "a"], "Zone": [7, 8], "size": [3, 1]})
    test.to_parquet(path := tmp_path / "test.parquet")
    dataset = csv(table(size=[1, 3] * 6, zone=["north", "7", "7"] * 4), test_data=str(path))
    assert (len(dataset.train), dataset.test.y.tolist()) == (12, [1, 0])
    assert dataset.inputs.scaled(dataset.test.x)[:, :3].tolist() == [[1, 1, 0], [-1, 0, 0]]
    test.assign(LABEL=["a", "c"]).to_parquet(path)
    with pytest.raises(UserError, match=r"test.parquet: row 2, .* has no class 'c'"):
        csv(table(size=[1, 3] * 6), test_data=str(path))


def shop(cities):
    """The class follows from the city alone."""
    city = cities * (120 // len(cities))
    kind = [f"from {name}" for name in city]
    return pd.DataFrame({"size": [None, *NOISE[1:]], "home_city": city, "kind": kind})


def test_a_later_stage_learns_new_categories_in_any_order_of_columns(command):
    first, second = shop(["Oslo", "Lima"]), shop(["Pune", "Kobe"])
    first.to_csv("first.csv", index=False)
    second.iloc[:, ::-1].rename(columns={"home_city": " Home City"}).to_excel("second.xlsx")
    command.train("--data first.csv --label-column kind --epochs 20")
    with pytest.warns(UserWarning, match="'home_city' not learned, and read as empty: Kobe, Pune"):
        camels_train.load("run").predict(second)
    shown = command("learn run --data second.xlsx --epochs 60").output
    assert "New categories of 'home_city': Kobe, Pune" in shown
    both = pd.concat([first, second])
    assert camels_train.load("run").predict(both.drop(columns="kind")).labels == list(both["kind"])
    both.to_json("both.jsonl", orient="records", lines=True)
    assert "240 labelled inputs: 100.00%" in command("predict run both.jsonl").stderr
    with pytest.raises(UserError, match="takes a table with the columns size, home_city"):
        camels_train.load("run").predict(np.zeros((2, 3)))


def test_a_run_without_a_header_predicts_with_and_without_its_label(command):
    frame = shop(["Oslo", "Lima"]).iloc[:, ::-1]
    frame.to_csv("d.csv", header=False, index=False)
    frame.iloc[:, 1:].to_csv("q.csv", header=False, index=False)
    command.train("--data d.csv --no-header --label-column 1 --epochs 20")
    assert "120 labelled inputs: 100.00%" in command("predict run d.csv").stderr
    for query in ("q.csv", pd.read_csv("d.csv", header=None), pd.read_csv("q.csv", header=None)):
        assert camels_train.load("run").predict(query).labels == list(frame["kind"])


def test_each_file_has_its_own_encoding_and_its_own_spelling_of_true(command):
    frame = shop(["Омск", "Тула"]).assign(kind=[True, False] * 60)
    frame.to_csv("d.csv", index=False, encoding="cp1251")
    frame.assign(kind=["TRUE", "FALSE"] * 60)[1:].to_csv("r.csv", index=False)
    command.train("--data d.csv --encoding cp1251 --label-column kind --epochs 20")
    assert "New classes: none" in command("learn run --data r.csv --epochs 1").output
    assert "100.00%" in command("predict run r.csv").stderr
    model = camels_train.load("run")
    assert model.predict("d.csv", encoding="cp1251").labels[1:] == model.predict("r.csv").labels


def test_a_run_with_more_categories_than_it_keeps_resumes(command, monkeypatch):
    monkeypatch.setattr(features, "_MOST_CATEGORIES", 2)
    shop(["Oslo", "Lima", "Pune", "Kobe"]).to_csv("d.csv", index=False)
    assert command.train("--data d.csv --label-column kind --epochs 1") == command.train("--resume")


def test_data_frames_from_python(tmp_path):
    frame = shop(["Oslo", "Lima"])
    frame.to_csv(tmp_path / "d.csv", index=False)
    typed = frame.astype({"size": "Float64", "home_city": "category"})
    runs = [
        camels_train.train(data, label_column="kind", epochs=1)
        for data in (
            tmp_path / "d.csv",
            typed,
            (frame, frame["kind"]),
            (frame.iloc[:, :2], frame[["kind"]]),
        )
    ]
    assert all(run["losses"] == runs[0]["losses"] for run in runs)
    with pytest.raises(UserError, match="in different orders"):
        camels_train.train((frame[::-1], frame["kind"]))
    with pytest.raises(UserError, match="differ in the columns Size, size"):
        camels_train.train([frame, frame.rename(columns={"size": "Size"})], label_column="kind")
    tasks = [frame, shop(["Pune", "Kobe"])]
    results = camels_train.train(tasks, label_column="kind", epochs=60)
    assert results["accuracy_matrix"] == [[1, 0], [1, 1]]


def test_a_task_column_gives_the_tasks(command):
    lines = [f"{i % 4},{i % 2},{'ab'[i % 2]}{i % 4 // 2},{[10, 9][i % 4 // 2]}" for i in range(40)]
    (command.folder / "d.csv").write_text("\n".join(["u,v,label,Task", *lines]))
    shown = command("train --data d.csv --out shown --epochs 1").output
    assert "8 to test on (a random 20% of each class)" in shown
    results = command.train("--data d.csv --epochs 40")
    assert results["task_names"] == ["9", "10"]
    assert results["output_names"] == ["a0", "a1", "b0", "b1"]
    assert results["accuracy_matrix"] == [[1, 0], [1, 1]]
    assert "--tasks is 3, but d.csv gives 2" in command.error("train --data d.csv --tasks 3")
    assert "needs images" in command.error("train --data d.csv --model dla")
