"""Several seeds, and several runs in one table."""

import csv
import io
import json
import statistics

import pytest
from torch import nn

import camels_train
from camels_train.experiments.engine.trainer import Trainer
from support.own_tasks import clusters, encoder, three_tasks, train

QUICK = "--tasks 2 --epochs 1 --hidden-dim 16"


def accuracies(folder):
    files = sorted(folder.glob("seed-*/results.json"))
    return [json.loads(file.read_text())["average_accuracy"] for file in files]


def test_seeds_end_with_the_mean_and_the_deviation(command):
    output = command(f"train {QUICK} --seeds 3 --seed 4 --out runs").stdout
    found = accuracies(command.folder / "runs")
    assert found[2] == command.train(f"{QUICK} --seed 6")["average_accuracy"]
    assert len(set(found)) == 3
    summary = f"camels 3 {100 * statistics.mean(found):.2f} ± {100 * statistics.stdev(found):.2f} "
    assert " ".join(output.splitlines()[-1].split()).startswith(summary)
    assert output.endswith(command("table runs").stdout)


def test_interrupted_seeds_resume_without_their_flags(command, monkeypatch):
    step = Trainer.step

    def stop_in_the_second_seed(trainer, batch):
        if trainer.settings.seed == 1:
            raise KeyboardInterrupt
        return step(trainer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", stop_in_the_second_seed)
        command.error(f"train {QUICK} --seeds 3 --out runs")
    assert "seed-1 is unfinished" in command.error("table runs")
    assert "already holds a run" in command.error(f"train {QUICK} --seeds 3 --out runs")
    assert "Give --seeds again" in command.error("train --out runs --resume")
    command("train --seeds 3 --out runs --resume")
    command(f"train {QUICK} --seeds 3 --out whole")
    assert accuracies(command.folder / "runs") == accuracies(command.folder / "whole")


@pytest.fixture(scope="module")
def made_up():
    real = dict(train(epochs=1))

    def run(accuracy, **config):
        figures = {"average_accuracy": accuracy, "forgetting": 0.01, "backward_transfer": -0.01}
        return real | figures | {"config": real["config"] | config}

    return run


def rows_of(runs):
    return list(csv.reader(io.StringIO(camels_train.table(runs, format="csv"))))


def test_only_runs_that_differ_in_their_seed_share_a_row(made_up):
    runs = [made_up(0.5), made_up(0.7, seed=1), made_up(0.9, lr=0.5), made_up(0.1, method="er")]
    assert [row[:5] for row in rows_of(runs)] == [
        ["method", "lr", "seeds", "average_accuracy", "average_accuracy_deviation"],
        ["camels", "0.01", "2", "60.00", "14.14"],
        ["camels", "0.5", "1", "90.00", ""],
        ["er", "0.01", "1", "10.00", ""],
    ]
    assert len(rows_of([made_up(0.5), made_up(0.5)])) == 3  # one seed twice is not two seeds


def test_other_data_or_another_model_of_the_same_name_is_another_row():
    with_tanh = encoder()
    with_tanh[1] = nn.Tanh()
    runs = [
        train(model=encoder(), seeds=2, epochs=1),
        train(three_tasks()[::-1], model=encoder(), seed=2, epochs=1),
        train(model=with_tanh, seed=3, epochs=1),
    ]
    assert [row[1:4] for row in rows_of(runs)] == [
        ["data", "model", "seeds"],
        ["tensors (1)", "Sequential (1)", "2"],
        ["tensors (2)", "Sequential (1)", "1"],
        ["tensors (1)", "Sequential (2)", "1"],
    ]


def test_stages_that_follow_other_data_are_other_rows(tmp_path):
    stages = []
    for seed, first in enumerate([[0, 1], [0, 1], [2, 3]]):
        train([clusters(first)], out=tmp_path / str(seed), seed=seed, epochs=1)
        stages += [
            camels_train.learn(tmp_path / str(seed), [clusters([4, 5])], model=encoder, epochs=1)
        ]
    assert [row[1:3] for row in rows_of(stages)[1:]] == [["tensors (1)", "2"], ["tensors (2)", "1"]]


def test_a_run_beside_seeds_hides_none(tmp_path):
    train(out=tmp_path, seeds=2, epochs=1)
    train(out=tmp_path, method="er", epochs=1)
    assert [row[:2] for row in rows_of(tmp_path)[1:]] == [["er", "1"], ["camels", "2"]]


def test_a_folder_that_is_named_twice_counts_once(tmp_path):
    train(out=tmp_path, epochs=1)
    assert rows_of([tmp_path, [tmp_path]]) == rows_of(tmp_path)


def test_latex(made_up):
    runs = [made_up(0.5, method="python:A_b&c"), made_up(0.7, method="python:A_b&c", seed=1)]
    assert camels_train.table(runs, format="latex").splitlines() == [
        r"\begin{tabular}{lrrrr}",
        r"\hline",
        r"method & seeds & accuracy, \% & forgetting & backward transfer \\",
        r"\hline",
        r"A\_b\&c & 2 & 60.00 $\pm$ 14.14 & 1.00 $\pm$ 0.00 & $-$1.00 $\pm$ 0.00 \\",
        r"\hline",
        r"\end{tabular}",
    ]


def test_a_name_stays_text_in_a_spreadsheet(made_up):
    rows = rows_of([made_up(0.5, data='=cmd(),"x"'), made_up(0.5, data="b.csv")])
    assert [row[1] for row in rows] == ["data", '\'=cmd(),"x"', "b.csv"]
    assert rows[1][-2] == "-1.00"


def test_what_is_no_run_is_named(command):
    (command.folder / "empty").mkdir()
    assert "empty holds no run" in command.error("table empty")
    with pytest.raises(ValueError, match="at least one run"):
        camels_train.table([])
