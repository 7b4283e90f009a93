import numpy as np
import pandas as pd
import pytest

import camels_train
from support.reading import column, load

ROWS = np.arange(100)
STREAM = pd.DataFrame(
    {
        "day": pd.date_range("2024-01-01", periods=100).strftime("%d/%m/%Y"),
        "size": ROWS + 0.5,
        "label": ROWS % 2,
    }
)


def rows(dataset, part, stage):
    own = part.where(part.tasks == stage)
    return [round(size - 0.5) for size in column(dataset, "size", own)]


@pytest.mark.parametrize(
    ("frame", "settings", "name"),
    [
        (STREAM.sample(frac=1, random_state=0), {"time_column": "Day"}, "2024-02-20 to 2024-04-09"),
        (STREAM.assign(day=ROWS + 1900)[::-1], {"time_column": "day"}, "1950 to 1999"),
        (STREAM, {"time_order": True}, "row 51 to row 100"),
    ],
)
def test_each_stage_holds_out_its_latest_rows(tmp_path, frame, settings, name):
    frame.to_csv(path := tmp_path / "d.csv", index=False)
    dataset = load(path, stages=2, **settings)
    assert dataset.task_names[1] == name
    assert rows(dataset, dataset.train, 1) == list(range(50, 90))
    assert [rows(dataset, dataset.test, n) for n in (0, 1)] == [[*range(40, 50)], [*range(90, 100)]]
    validated = load(path, stages=2, validation=0.25, **settings)
    assert rows(validated, validated.test, 1) == list(range(80, 90))


def test_rows_of_one_time_stay_in_one_stage_and_the_run_resumes(command):
    month = np.repeat(np.arange(1, 8), [55, 5, 5, 5, 10, 10, 10])
    STREAM.assign(day=month).to_csv("d.csv", index=False)
    results = command.train("--data d.csv --time-column day --epochs 1")
    assert results["task_names"] == ["1", "2", "3 to 5", "6 to 7"]
    assert command.train("--resume") == results


def test_a_stage_of_one_row_joins_another_and_named_tasks_follow_the_time(tmp_path):
    STREAM.assign(day=np.repeat([1, 2, 3], [50, 1, 49])).to_csv(
        path := tmp_path / "d.csv", index=False
    )
    assert load(path, stages=5, time_column="day").task_names == ["1 to 2", "3"]
    STREAM.assign(task=np.repeat(["jan", "feb", "apr"], [31, 29, 40]))[::-1].to_csv(
        path, index=False
    )
    assert load(path, time_column="day").task_names == ["jan", "feb", "apr"]
    with pytest.warns(UserWarning, match="'day' runs backwards"):
        load(path, time_order=True)


def test_a_separate_test_file_scores_every_stage(tmp_path):
    STREAM[:80].to_csv(tmp_path / "d.csv", index=False)
    STREAM[80:].to_csv(test := tmp_path / "t.csv", index=False)
    dataset = load(tmp_path / "d.csv", stages=2, time_column="day", test_data=str(test))
    assert rows(dataset, dataset.train, 1) == list(range(40, 80))
    assert rows(dataset, dataset.test, 0) == rows(dataset, dataset.test, 1) == list(range(80, 100))


def test_a_run_in_time_order_and_its_next_stage(command):
    STREAM[:80].to_csv("d.csv", index=False)
    STREAM[80:].to_csv("later.csv", index=False)
    results = command.train("--data d.csv --time-column day --tasks 2 --epochs 1")
    assert results["accuracy_ahead"] == np.diag(results["accuracy_matrix"]).mean()
    shown = command("learn run --data later.csv --epochs 1").output
    assert "16 to train on, 4 to test on (the latest 20% of each stage)" in shown
    assert "not by --scenario split" in command.error(
        "train --data d.csv --time-order --scenario split"
    )
    STREAM.assign(day=STREAM["day"].mask(ROWS == 3)).to_csv("d.csv", index=False)
    message = command.error("train --data d.csv --time-column day")
    assert "line 5, column 'day': an empty cell is no time" in message


QUICK = {"tasks": 3, "epochs": 2, "hidden_dim": 32, "latent_dim": 16, "buffer": 60}


def sales(count=300):
    """Of three stages. `rebate` is constant in the first one, and `stock` is empty."""
    random, is_later = np.random.default_rng(0), np.arange(count) >= count // 3
    frame = pd.DataFrame(
        {
            "time": pd.date_range("2024-01-01", periods=count, freq="h"),
            "price": random.normal(size=count),
            "rebate": 0.1 + is_later * random.normal(size=count),
            "stock": np.where(is_later, random.normal(2000, 5, count), np.nan),
            "shop": random.choice(["north", "south"], count),
        }
    )
    # Among the first stage's test rows are values that only later stages train on.
    frame.loc[count // 3 - 2, ["rebate", "stock", "shop"]] = 0.7, 1990.5, "west"
    return frame.assign(label=frame["price"] + random.normal(size=count))


def with_other_future(frame, start):
    changed, later = frame.copy(), frame.index[start:]
    changed.loc[later, ["price", "rebate", "stock", "label"]] *= 1000
    changed.loc[later[::3], "price"] = np.nan
    changed.loc[later, "shop"] = np.resize(["west", "east", "south", "west"], len(later))
    changed.loc[later, "time"] += pd.to_timedelta(np.arange(len(later)) * 5, "D")
    return changed


def assert_alike_up_to(stages, first, second):
    matrix = "error_matrix" if "error_matrix" in first else "accuracy_matrix"
    corners = [np.array(each[matrix])[:stages, :stages].tolist() for each in (first, second)]
    assert corners[0] == corners[1]
    losses = [
        [line for line in each["losses"] if line["task"] < stages] for each in (first, second)
    ]
    assert losses[0] == losses[1]
    assert first["losses"] != second["losses"]


@pytest.mark.parametrize(
    ("stages", "method", "target"),
    [(1, "camels", "regression"), (2, "derpp", "regression"), (2, "cls-er", "classes")],
)
def test_later_rows_leave_the_earlier_stages_of_a_table_as_they_were(stages, method, target):
    results = []
    for frame in (sales(), with_other_future(sales(), 100 * stages)):
        frame = frame.assign(label=frame["label"] > 0) if target == "classes" else frame
        settings = {"method": method, "target": target, "time_column": "time"}
        results.append(camels_train.train(frame, **settings, **QUICK))
    assert_alike_up_to(stages, *results)


@pytest.mark.parametrize("kind", ["rows", "images", "tensors"])
def test_later_rows_leave_the_earlier_stages_of_arrays_as_they_were(tmp_path, kind):
    random, results = np.random.default_rng(0), []
    x, y = random.random((90, 4, 4) if kind == "images" else (90, 5)), random.normal(size=90)
    for growth in (1, 77):
        x[60:] *= growth
        y[60:] *= growth
        np.savez(path := tmp_path / "d.npz", x=x, y=y)
        data = (x, y) if kind == "tensors" else path
        results.append(camels_train.train(data, target="regression", time_order=True, **QUICK))
    assert_alike_up_to(2, *results)


@pytest.mark.parametrize("case", ["constant", "empty", "growing", "categories", "weekdays"])
def test_what_the_first_stage_lacked_is_learned_later(case):
    random, is_later = np.random.default_rng(0), np.arange(1200) >= 600
    signal, other = random.normal(size=(2, 1200))
    hours = np.cumsum(np.where(is_later, 7, 0.25))
    time = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
    shops = np.where(is_later, 2 + np.arange(1200) % 70, np.arange(1200) % 2)
    cells, label = {
        "constant": (0.1 + is_later * signal / 1e4, signal > 0),
        "empty": (np.where(is_later, 2000 + signal, np.nan), signal > 0),
        "growing": (np.where(is_later, 1e4, 1) * signal, signal + other > 0),
        "categories": ([f"shop {number}" for number in shops], shops % 2 == 0),
        "weekdays": (signal, time.day_of_week > 3),
    }[case]
    frame = pd.DataFrame({"time": time, "cell": cells, "other": other, "label": label})
    settings = QUICK | {"tasks": 2, "epochs": 12, "lr": 0.01, "method": "sgd"}
    del settings["buffer"]
    results = camels_train.train(frame, time_column="time", **settings)
    assert results["accuracy_matrix"][1][1] > 0.9


def test_a_target_that_grows_is_learned_and_stored_with_its_scales(tmp_path):
    x = np.random.default_rng(0).normal(size=600)
    growth = np.repeat([1, 1000], 300)
    frame = pd.DataFrame({"x": x * growth, "label": 3 * x * growth})
    settings = QUICK | {"tasks": 2, "epochs": 20, "lr": 0.01, "out": tmp_path, "method": "derpp"}
    results = camels_train.train(frame, target="regression", time_order=True, **settings)
    latest = frame[-60:]
    error = np.abs(camels_train.load(tmp_path).predict(latest).values.numpy() - latest["label"])
    assert error.mean() == pytest.approx(results["error_matrix"][1][1], rel=1e-3)
    assert error.mean() < 0.2 * latest["label"].abs().mean()


@pytest.mark.parametrize("method", ["camels", "joint"])
def test_a_run_that_is_stopped_resumes_with_the_scales_of_each_stage(tmp_path, method):
    def stop(progress):
        if progress.task == 1 and progress.done == 1:
            raise KeyboardInterrupt

    frame = with_other_future(sales(), 200)
    settings = QUICK | {"target": "regression", "time_column": "time", "method": method}
    del settings["buffer"]
    with pytest.raises(KeyboardInterrupt):
        camels_train.train(frame, out=tmp_path, on_progress=stop, **settings)
    resumed = camels_train.train(frame, out=tmp_path, resume=True, **settings)
    assert resumed["error_matrix"] == camels_train.train(frame, **settings)["error_matrix"]


def test_a_further_stage_learns_a_column_that_was_constant_throughout(tmp_path):
    signal, other = np.random.default_rng(0).normal(size=(2, 600))
    frame = pd.DataFrame({"cell": 1000 * signal, "other": other, "label": signal + other > 0})
    settings = QUICK | {"lr": 0.01, "method": "er"}
    camels_train.train(frame[:90].assign(cell=0.5), time_order=True, out=tmp_path, **settings)
    assert camels_train.learn(tmp_path, frame[90:], epochs=10)["accuracy_ahead"] > 0.9


@pytest.mark.parametrize("name", ["x", "label"])
def test_one_wild_value_in_a_later_stage_sets_no_scale(name):
    x = np.random.default_rng(0).normal(size=600)
    frame = pd.DataFrame({"x": x, "label": 3 * x})
    frame.loc[350, name] = 999_999_999
    settings = QUICK | {"tasks": 2, "epochs": 10, "lr": 0.01, "method": "er", "model": "plain-mlp"}
    results = camels_train.train(frame, target="regression", time_order=True, **settings)
    assert results["error_matrix"][1][1] < 0.5
