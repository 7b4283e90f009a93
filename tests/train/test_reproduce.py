import statistics
import tomllib

import pytest

from camels_train.engine.trainer import Trainer
from camels_train.experiments.pool import complete
from camels_train.experiments.presets import load_experiments
from camels_train.runs.folder import RunFolder

BENCHMARKS = {b.name: b for experiment in load_experiments().values() for b in experiment}
QUICK = "reproduce baselines --data digits --buffer 20 --out out"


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
