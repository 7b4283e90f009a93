"""What `train`, `fit` and `learn` return."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from camels_train import metrics
from camels_train.config.settings import shown
from camels_train.predictor import Predictor


class Results(Mapping[str, Any]):
    """The entries of a run's results.json, such as ``results["average_accuracy"]``.

    Attributes:
        model: The trained model, as `camels_train.load` would give it.
        folder: Where the run is stored, or None.
    """

    def __init__(self, record: dict[str, Any], model: Predictor, folder: Path | None) -> None:
        self._record = record
        self.model = model
        self.folder = folder

    def __getitem__(self, key: str) -> Any:
        return self._record[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._record)

    def __len__(self) -> int:
        return len(self._record)

    def __repr__(self) -> str:
        average = metrics.measure_of(self).average
        return (
            f"<Results of {shown(self['config']['method'])}: {average} {self[average]:.4f}, "
            f"forgetting {self['forgetting']:.4f}>"
        )
