"""The stages of a run, whether `camels fit` or `camels train` made it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from camels_train.config.options import Option
from camels_train.errors import UserError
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

    def model(self, stage: int | None = None) -> Predictor:
        """Stages count from 1. By default it is the newest."""
        number = len(self.ids) if stage is None else Option(kind=int).checked("--stage", stage)
        if not 1 <= number <= len(self.ids):
            raise UserError(
                f"--stage is {number}, and {self.path} has the stages 1 to {len(self.ids)}."
            )
        return self._load(number)


def open_run(path: Path, device: str = "cpu", backbone: Any = None) -> OpenRun:
    """``backbone`` is the user's own encoder, if the run was made with one."""
    if (folder := FitFolder(path)).holds_a_run():
        run = StoredRun(folder, device, backbone)
        records = run.manifest["stages"]
        return OpenRun(path, [record["id"] for record in records], run.stage, records)

    from camels_train.experiments.runs import prediction, stages
    from camels_train.experiments.runs.folder import RunFolder

    usable = prediction.usable_stages(RunFolder(path))
    return OpenRun(
        path,
        [stages.identity(stage.read_results()) if stage.is_finished() else "" for stage in usable],
        lambda number: prediction.load_predictor(path, usable[number - 1], device, backbone),
    )
