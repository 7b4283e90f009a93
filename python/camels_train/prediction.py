"""Using a trained run."""

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from camels_train import evaluation, methods
from camels_train.config import Config, make_config
from camels_train.data import InputFormat, Query, Samples, load_query
from camels_train.devices import resolve_device
from camels_train.errors import UserError
from camels_train.model import Classifier
from camels_train.storage import RunFolder


class Prediction(NamedTuple):
    labels: list[str]
    confidence: Tensor  # the softmax of the chosen class
    embeddings: Tensor  # unit rows


class Predictor:
    """The newest finished model of a run. It needs no task id."""

    def __init__(self, run: Path, settings: dict[str, Any]) -> None:
        folder = RunFolder(run)
        if not folder.holds_a_run():
            raise UserError(f"{run} holds no run. Give a folder from `camels train`.")
        if not folder.is_finished():
            warnings.warn(f"{run} is unfinished, so its last checkpoint is used.", stacklevel=3)
        state = folder.stage(max(folder.finished_stages(), 1)).read_checkpoint()
        if state["model"].pop("allowed_outputs", None) is not None:
            warnings.warn(
                f"{run} was trained with task ids (--protocol task), and will do worse without.",
                stacklevel=3,
            )
        config = make_config(Config(**state["config"]).settings | settings)
        self.classes: list[str] = state["output_names"]
        self._config, self._inputs = config, InputFormat(**state["inputs"])
        with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's numbers
            self._model = Classifier(config, self._inputs, len(self.classes))
        self._model.load_state_dict(state["model"])
        self._model.to(resolve_device(config))
        memory = None
        if config.classifier == "prototype":
            method = methods.load(config.method)(config, self._model)
            method.load_state_dict(state["method"])
            memory = method.memory or None
        self._score = evaluation.scorer(self._model, memory)

    def predict(self, inputs: Any) -> Prediction:
        """``inputs`` is a path, or an array or tensor with a row for each sample."""
        if isinstance(inputs, str | os.PathLike):
            return self._predict(self._read(Path(inputs)).samples)
        if isinstance(inputs, Image.Image) or (
            isinstance(inputs, list) and inputs and isinstance(inputs[0], str | os.PathLike)
        ):
            raise UserError(
                "Give one path (a file or a folder), or an array with a row for each sample."
            )
        if isinstance(inputs, Tensor):
            inputs = inputs.detach().cpu()
            inputs = inputs.float() if inputs.dtype == torch.bfloat16 else inputs
        elif self._inputs.columns and hasattr(inputs, "columns"):  # a data frame
            inputs = inputs[self._inputs.columns]
        x = self._inputs.convert(np.asarray(inputs), "inputs")
        return self._predict(Samples(x, torch.arange(len(x))))

    def _read(self, path: Path) -> Query:
        return load_query(path.expanduser(), self._config, self._inputs, self.classes)

    @torch.no_grad()
    def _predict(self, samples: Samples) -> Prediction:
        z = self._model.snapshot_of(samples)
        if (faulty := (~z.isfinite().all(dim=1)).nonzero()).numel():
            raise UserError(
                f"Sample {int(faulty[0]) + 1} is too far from the training data's range."
            )
        confidence, chosen = self._score(z).softmax(dim=1).max(dim=1)
        labels = [self.classes[index] for index in chosen.tolist()]
        return Prediction(labels, confidence.cpu(), F.normalize(z).cpu())
