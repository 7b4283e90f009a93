"""The runs of `camels train` that 6cff754 stored."""

from pathlib import Path
from unittest import mock

from click.testing import CliRunner

import camels_train
from camels_train.cli import camels
from support.releases import REPLAY, SMALL, command, interrupted, predictions, results, write_data

# Medoids can tie, and then a processor's rounding decides what is stored.
_PLUS = f"--method camels-plus {REPLAY} --memory-select random"
# Each is stored as it was in the middle of its second task.
HALF_FINISHED = {
    "camels-plus": _PLUS,
    "augmented": f"--method camels {REPLAY} --augment crop-flip",
    "cls-er": f"--method cls-er {REPLAY}",
}
FINISHED = {
    "derpp": f"--data first.npz --method derpp {REPLAY}",
    "table": f"--data first.csv --label-column kind {REPLAY}",
}
# Each had two stages when --overwrite began. It stopped as the new run trained, or was moved in.
OVERWRITTEN = ["overwritten/partial", "overwritten/finished"]
RUNS = [*(f"finished/{name}" for name in FINISHED), "staged", *OVERWRITTEN]


def _stopped_while_moving_in(line):
    """Stops once the old run's files are gone, and only a part of the new run's are in place."""
    replace = Path.replace

    def replace_and_stop_in_time(source, target):
        replace(source, target)
        if Path(target).with_name("camels-overwrite.finished").exists():
            raise KeyboardInterrupt

    with mock.patch.object(Path, "replace", replace_and_stop_in_time):
        assert CliRunner().invoke(camels, line.split()).exit_code == 130


def store():
    write_data()
    for name, flags in HALF_FINISHED.items():
        interrupted(f"train --data first.npz {SMALL} {flags} --out half/{name}", epochs=3)
    for name, flags in FINISHED.items():
        command(f"train {SMALL} {flags} --out finished/{name}")
    for run in ["staged", *OVERWRITTEN]:
        command(f"train --data first.npz {SMALL} {_PLUS} --out {run}")
        command(f"learn {run} --data second.npz --epochs 2")
    command("evaluate staged first.npz")
    interrupted("learn staged --data third.npz --epochs 2", epochs=1)
    anew = f"train --data first.npz {SMALL} --method er {REPLAY} --overwrite --out"
    interrupted(f"{anew} overwritten/partial", epochs=3)
    _stopped_while_moving_in(f"{anew} overwritten/finished")


def resume(run):
    command(f"train --out {run} --resume")
    return results(run)


def learn_on(run):
    data = "second.csv" if run.endswith("table") else "second.npz"
    return dict(camels_train.learn(run, data, epochs=2))


def carry_on():
    found = {"predictions": {run: predictions(run) for run in RUNS}}
    found["evaluation"] = camels_train.evaluate("staged", "first.npz")
    stopped = [*(f"half/{name}" for name in HALF_FINISHED), *OVERWRITTEN]
    found["resumed"] = {run: resume(run) for run in stopped}
    found["replaced"] = {run: predictions(run) for run in OVERWRITTEN}
    command("learn staged --resume")
    found["stage"] = results("staged/stage-3")
    found["learned"] = {name: learn_on(f"finished/{name}") for name in FINISHED}
    return found
