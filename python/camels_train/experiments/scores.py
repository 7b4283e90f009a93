"""A benchmark's table as a CSV file, with a line for each run."""

import csv
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from camels_train.config.settings import Settings
from camels_train.experiments.stored import CIRCUMSTANCES

_BOUNDARIES = ("shifts", "undetected", "false_alarms", "longest_delay")


class Score(NamedTuple):
    row: str
    seed: int
    accuracies: list[float]  # the final one of each task; none where the run diverged
    boundaries: dict[str, int]  # for a stream
    settings: Settings  # those that the preset and the flags state

    @classmethod
    def of_run(cls, row: str, settings: Settings, results: Mapping[str, Any] | None) -> "Score":
        stated = {key: value for key, value in settings.items() if key not in CIRCUMSTANCES}
        stated["data"] = Path(stated["data"]).name
        boundaries = {}
        if found := (results or {}).get("boundaries"):
            counts = [len(found[key]) for key in ("true", "missed", "false")]
            figures = [*counts, max(found["delays"], default=0)]
            boundaries = dict(zip(_BOUNDARIES, figures, strict=True))
        accuracies = results["accuracy_matrix"][-1] if results else []
        return cls(row, stated.pop("seed"), accuracies, boundaries, stated)

    @property
    def average(self) -> float:
        return sum(self.accuracies) / len(self.accuracies)


def as_csv(scores: list[Score]) -> str:
    tasks = [f"task_{task + 1}" for task in range(max(len(each.accuracies) for each in scores))]
    boundaries = _BOUNDARIES if any(each.boundaries for each in scores) else ()
    text = io.StringIO()
    columns = ["row", "seed", "average", *tasks, *boundaries, "settings"]
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for score in scores:
        figures = [score.average, *score.accuracies] if score.accuracies else []
        cells = zip(["average", *tasks], (f"{figure:.6f}" for figure in figures), strict=False)
        line = {"row": score.row, "seed": score.seed, "settings": json.dumps(score.settings)}
        writer.writerow(line | dict(cells) | score.boundaries)
    return text.getvalue()


def from_csv(text: str) -> list[Score]:
    return [
        Score(
            line["row"],
            int(line["seed"]),
            [float(cell) for key, cell in line.items() if key.startswith("task_") and cell],
            {key: int(line[key]) for key in _BOUNDARIES if line.get(key)},
            json.loads(line["settings"]),
        )
        for line in csv.DictReader(io.StringIO(text))
    ]
