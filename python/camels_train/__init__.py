"""The trainer behind the `camels` command. Its Python interface is `load`; the rest is internal."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from camels_train.prediction import Predictor

__all__ = ["load"]


def load(run: str | os.PathLike[str], *, device: str = "cpu") -> "Predictor":
    """The newest model in a run's folder. ``load(run).predict(x)`` gives labels and embeddings."""
    from camels_train.prediction import Predictor  # here, so that `camels --help` needs no torch

    return Predictor(Path(run).expanduser(), {"device": device})
