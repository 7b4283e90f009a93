import numpy as np
import pandas as pd
import pytest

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
