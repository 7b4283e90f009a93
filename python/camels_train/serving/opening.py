"""The stages of a run, whether `camels fit` or `camels train` made it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from camels_train.config.options import Option
from camels_train.errors import UserError
from camels_train.learner import summary
from camels_train.learner.history import Record
from camels_train.learner.saving import StoredRun
from camels_train.predictor import Predictor
from camels_train.store.fit_folder import FitFolder


@dataclass(frozen=True)
class OpenRun:
    path: Path
    ids: list[str]  # one for each stage. No other run has them.
    _load: Callable[[int], Predictor]
    records: Sequence[Record] = ()  # none for a run of `camels train`, which only ever learns
    retired: Callable[[], Sequence[str]] = tuple  # gives the classes that it has ever retired

    def stages_with_models(self) -> list[int]:
        removed = {record["stage"] for record in self.records if record["removed"]}
        return [number for number in range(1, len(self.ids) + 1) if number not in removed]

    def model(self, stage: int | None = None) -> Predictor:
        """Stages count from 1. By default it is the newest."""
        number = len(self.ids) if stage is None else Option(kind=int).checked("--stage", stage)
        if not 1 <= number <= len(self.ids):
            raise UserError(
                f"--stage is {number}, and {self.path} has the stages 1 to {len(self.ids)}."
            )
        if number not in (stages := self.stages_with_models()):
            nearest = [n for n in stages if n < number][-1:] + [n for n in stages if n > number][:1]
            why = summary.WHY_REMOVED[self.records[number - 1]["removed"]]
            raise UserError(
                f"Stage {number} cannot answer. {why} Choose stage "
                f"{' or '.join(map(str, nearest))}, or another that `camels history` shows as kept."
            )
        return self._load(number)


def _retired(run: StoredRun) -> Sequence[str]:
    """Only the sums name those that came with a merge, and they are slow to read."""
    records = run.manifest["stages"]
    if records[0].get("retired_classes"):
        return run.newest().seen.retired
    return [each["name"] for each in records if each["change"] == "retire" and each["name"]]


def open_run(path: Path, device: str = "cpu", backbone: Any = None) -> OpenRun:
    """``backbone`` is the user's own encoder, if the run was made with one."""
    if (folder := FitFolder(path)).holds_a_run():
        run = StoredRun(folder, device, backbone)
        records = run.manifest["stages"]
        return OpenRun(
            path, [each["id"] for each in records], run.stage, records, partial(_retired, run)
        )

    from camels_train.experiments.runs import prediction, stages
    from camels_train.experiments.runs.folder import RunFolder

    usable = prediction.usable_stages(RunFolder(path))
    return OpenRun(
        path,
        [stages.identity(stage.read_results()) if stage.is_finished() else "" for stage in usable],
        lambda number: prediction.load_predictor(path, usable[number - 1], device, backbone),
    )
