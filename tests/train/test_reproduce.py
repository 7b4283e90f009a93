import statistics
import tomllib

import pytest

from camels_train.cli.reproduce import table_by_task
from camels_train.experiments import pool
from camels_train.experiments.engine.trainer import Trainer
from camels_train.experiments.pool import complete
from camels_train.experiments.presets import load_experiments
from camels_train.experiments.runs.folder import RunFolder
from camels_train.experiments.scores import Score, as_csv, from_csv

BENCHMARKS = {b.name: b for experiment in load_experiments().values() for b in experiment}
QUICK = "reproduce baselines --data digits --buffer 20 --out out"
QUICK_SETTINGS = {"data": "digits", "buffer": 20}


@pytest.mark.parametrize("benchmark_name", BENCHMARKS)
def test_presets_are_valid_and_every_rival_had_the_same_search(benchmark_name):
    preset = BENCHMARKS[benchmark_name]
    assert len({len(candidates) for candidates in preset.search.values()}) <= 1
    for name, chosen in preset.chosen.items() if preset.search else ():
        assert chosen in preset.search[name]
        assert all(complete(settings)["validation"] > 0 for settings in preset.candidates(name))
    for name in preset.shared:
        assert complete({"method": name} | preset.chosen[name]) == complete({"method": name})
    for settings in preset.rows().values():
        config = complete(settings)
        assert (config["validation"] > 0) == ("ablation" in benchmark_name)
        assert config["method"] != "camels" or config["replay_batch"] < config["latent_dim"]
    for figures in preset.published.values():
        assert statistics.fmean(figures[:-1] or figures) == pytest.approx(figures[-1], abs=0.01)


def test_the_table_and_a_restart(command, monkeypatch):
    first = command(f"{QUICK} --seeds 2")
    folders = [RunFolder(command.folder / f"out/split-online/er-seed{seed}") for seed in (0, 1)]
    scores = [100 * folder.read_results()["average_accuracy"] for folder in folders]
    rows = {line.split("|")[1].strip(): line for line in first.stdout.splitlines() if "|" in line}
    assert f"{statistics.fmean(scores):.2f} ± {statistics.stdev(scores):.2f}" in rows["er"]
    assert "86.10" in rows["er, published"]
    written = from_csv((command.folder / "out/split-online/table.csv").read_text())
    assert [100 * score.average for score in written if score.row == "er"] == pytest.approx(
        scores, abs=1e-4
    )
    assert written[0].settings == BENCHMARKS["split-online"].rows()["sgd"] | QUICK_SETTINGS

    trained, run = [], Trainer.run
    monkeypatch.setattr(
        Trainer, "run", lambda self, *rest: trained.append(self) or run(self, *rest)
    )
    for file in folders[1].path.iterdir():
        file.unlink()
    assert command(f"{QUICK} --seeds 2").stdout == first.stdout
    assert [(each.settings.method, each.settings.seed) for each in trained] == [("er", 1)]
    assert "--epochs was 1 and is now 2" in command.error(f"{QUICK} --epochs 2")


def test_tuning_picks_the_best_on_validation_data(command):
    printed = tomllib.loads(command(f"{QUICK} --tune --jobs 2").stdout)
    for name, chosen in printed["benchmarks"]["split-online"]["chosen"].items():
        folders = sorted((command.folder / "out/split-online/search").glob(f"{name}-?"))
        scores = [RunFolder(folder).read_results()["average_accuracy"] for folder in folders]
        assert chosen == BENCHMARKS["split-online"].search[name][scores.index(max(scores))]


def test_the_file_keeps_a_stream_and_a_run_that_diverged():
    boundaries = {"true": [9, 20, 30], "missed": [20], "false": [], "delays": [1, 2]}
    settings = {"data": "/home/some, set", "seed": 3, "device": "cpu"}
    results = {"accuracy_matrix": [[0.5] * 5], "boundaries": boundaries}
    scores = [Score.of_run("stream", settings, results), Score.of_run("camels", settings, None)]
    assert from_csv(as_csv(scores)) == scores
    assert scores[0].settings == {"data": "some, set"}
    assert list(scores[0].boundaries.values()) == [3, 1, 0, 2]
    lines = table_by_task(BENCHMARKS["stream-split"], scores, spread=False)
    assert [line[-1] for line in lines] == ["average", "50.00", "diverged"]


@pytest.mark.parametrize(
    ("line", "has_it", "expected"),
    [
        ("table2-cpu", True, "bfloat16"),
        ("table2-cpu", False, "float32"),
        ("table2-cpu --precision float32", True, "float32"),
        ("table1", True, "float32"),
    ],
)
def test_cifar_trains_in_bfloat16_where_there_is_any(command, monkeypatch, line, has_it, expected):
    asked = []
    monkeypatch.setattr("camels_ext._native.library.CPU_HAS_BFLOAT16", has_it)
    monkeypatch.setattr(pool, "_run", lambda job: asked.append(job[1]) or (job[0], None))
    assert command(f"reproduce {line}").exit_code == 0
    assert {settings["precision"] for settings in asked} == {expected}
