"""Using a trained run."""

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from camels_ext.memory import ReplayMemory
from camels_train import seeding
from camels_train.config.options import changed
from camels_train.config.settings import (
    FLAGS,
    FOR_ONE_FILE,
    FOR_PREDICTING,
    FROM_PYTHON,
    DataSettings,
    ModelSettings,
    Settings,
    flag,
)
from camels_train.config.stored import from_stored
from camels_train.data import InputFormat, Query, Samples, load_query
from camels_train.data.inputs import as_array
from camels_train.engine import evaluation
from camels_train.engine.devices import resolve_device
from camels_train.errors import UserError
from camels_train.models.backbones import Backbone, make_encoder
from camels_train.models.classifier import Classifier
from camels_train.runs import files, stages
from camels_train.runs.folder import RunFolder
from camels_train.runs.request import Objects


class Prediction(NamedTuple):
    labels: list[str]
    confidence: Tensor  # the softmax of the chosen class
    embeddings: Tensor  # unit rows


class Estimate(NamedTuple):
    """What a model with a numeric target predicts."""

    values: Tensor  # in the target's own units
    embeddings: Tensor


class Predictor:
    """A trained model. It needs no task id.

    Attributes:
        classes: The class names, in the order of the network's outputs. With a numeric target,
            that target's name.
        network: The torch.nn.Module, in eval mode. It has the parts ``encoder`` and ``head``.
    """

    def __init__(
        self,
        network: Classifier,
        classes: list[str],
        prototypes_from: ReplayMemory | None,
        reading: DataSettings,
    ) -> None:
        self.classes = classes
        self.network = network
        self._reading = reading
        self._score = evaluation.scorer(network, prototypes_from)

    def predict(self, inputs: Any, **settings: Any) -> Prediction | Estimate:
        """``inputs`` is a path, a data frame, or an array or tensor with a row for each sample.

        ``settings`` are the flags of `camels predict` that say how to read a file.
        """
        form = self.network.embed.inputs
        if isinstance(inputs, str | os.PathLike):
            return predict_file(self, Path(inputs).expanduser(), settings)[1]
        if form.columns and hasattr(inputs, "columns"):  # a data frame
            return predict_file(self, inputs, settings)[1]
        if settings:
            raise UserError(f"{', '.join(settings)} is for files and data frames, not for arrays.")
        is_paths = isinstance(inputs, list) and inputs and isinstance(inputs[0], str | os.PathLike)
        is_image = type(inputs).__module__.startswith("PIL.")
        if is_paths or is_image or isinstance(inputs, Dataset | DataLoader):
            raise UserError(
                "Give one path (a file or a folder), or an array with a row for each sample."
            )
        x = form.convert(as_array(inputs), "inputs")
        return self._predict(Samples(x, torch.arange(len(x))))

    @torch.no_grad()
    def _predict(self, samples: Samples) -> Prediction | Estimate:
        z = self.network.snapshot_of(samples)
        if (faulty := (~z.isfinite().all(dim=1)).nonzero()).numel():
            raise UserError(
                f"Sample {int(faulty[0]) + 1} is too far from the training data's range."
            )
        if target := self.network.embed.inputs.target:
            values = self._score(z).cpu()[:, 0].double() * target[1] + target[0]
            return Estimate(values, F.normalize(z).cpu())
        confidence, chosen = self._score(z).softmax(dim=1).max(dim=1)
        labels = [self.classes[index] for index in chosen.tolist()]
        return Prediction(labels, confidence.cpu(), F.normalize(z).cpu())


def predict_file(
    model: Predictor, data: Any, given: Settings
) -> tuple[Query, Prediction | Estimate]:
    """For a path or a frame. Also gives what was read: each input's name, and any label."""
    for name in (name for name in given if name not in FOR_PREDICTING):
        raise UserError(f"predict has no setting {name!r}. It has: {', '.join(FOR_PREDICTING)}.")
    # From Python, the run's decimal mark has always held for later files too.
    anew = {name: FLAGS[name].default for name in FOR_ONE_FILE if name != "decimal"}
    checked = {name: FLAGS[name].checked(flag(name), value) for name, value in given.items()}
    reading = changed(model._reading, **anew | checked)
    query = load_query(data, reading, model.network.embed.inputs, model.classes)
    return query, model._predict(query.samples)


def _newest_stage(run: RunFolder) -> RunFolder:
    run.refuse_seeds()
    if not run.is_occupied():
        raise UserError(f"{run.path} holds no run. Give a folder from `camels train`.")
    stages.warn_if_stray(run)
    finished, following = stages.read_chain(run)
    if not finished:
        warnings.warn(f"{run.path} is unfinished, so its last checkpoint is used.", stacklevel=1)
        return run
    for pending in (following, run.current().replacement):
        if pending.holds_a_run():
            warnings.warn(
                f"{pending.path} is unfinished, so {finished[-1].path} is used.", stacklevel=1
            )
    return finished[-1]


def load_predictor(run: Path, device_name: str, backbone: Backbone | None = None) -> Predictor:
    stage = _newest_stage(RunFolder(run))
    state = stages.read_model(stage)
    settings, classes = from_stored(state["config"]), state["output_names"]
    Objects(model=backbone).require(settings, "model")
    if backbone is not None and not settings["model"].startswith(FROM_PYTHON):
        raise UserError(f"{run} has our own {settings['model']}, so it takes no model=.")
    if state["model"].pop("allowed_outputs", None) is not None:
        warnings.warn(
            f"{run} was trained with task ids (--protocol task), and will do worse without.",
            stacklevel=1,
        )
    device, inputs = resolve_device(device_name), InputFormat(**state["inputs"])
    model_settings, memory = ModelSettings.pick(settings), None
    with seeding.restoring_afterwards(torch.device("cpu")):
        encoder = make_encoder(model_settings, inputs.scaled_shape, backbone)
        with files.fitting(stage.checkpoint_file):
            width = state["model"]["head.weight"].shape[1]
            network = Classifier(encoder, width, len(classes), inputs, model_settings).float()
            network.load_state_dict(state["model"])
            if model_settings.classifier == "prototype":
                memory = ReplayMemory(settings["buffer"], seed=0).to(device)
                memory.load_state_dict(state["method"]["memory"])
    return Predictor(
        network.to(device).eval(), classes, memory or None, DataSettings.pick(settings)
    )
