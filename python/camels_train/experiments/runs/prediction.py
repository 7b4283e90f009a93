"""Using a run of `camels train`."""

import functools
import warnings
from pathlib import Path

import torch
from torch import Tensor

from camels_ext.memory import ReplayMemory
from camels_train import seeding
from camels_train.config.settings import FROM_PYTHON, DataSettings, ModelSettings
from camels_train.data import InputFormat, Samples
from camels_train.data.targets import stored_target
from camels_train.devices import resolve_device
from camels_train.errors import UserError
from camels_train.experiments import methods
from camels_train.experiments.engine import evaluation
from camels_train.experiments.methods.base import Method
from camels_train.experiments.models.backbones import Backbone, make_encoder
from camels_train.experiments.models.classifier import Classifier
from camels_train.experiments.runs import stages
from camels_train.experiments.runs.folder import RunFolder
from camels_train.experiments.runs.request import Objects
from camels_train.experiments.stored import from_stored
from camels_train.predictor import Outputs, Predictor
from camels_train.store import files


class TrainedPredictor(Predictor):
    """Its network has the parts ``encoder`` and ``head``."""

    network: Classifier

    def __init__(
        self,
        network: Classifier,
        classes: list[str],
        prototypes_from: ReplayMemory | None,
        reading: DataSettings,
    ) -> None:
        inputs = network.embed.inputs
        super().__init__(network, stored_target(classes, inputs.target), inputs, reading)
        self._score = evaluation.scorer(network, prototypes_from)

    def forward(self, x: Tensor) -> Outputs:
        z = self.network.embed(x)
        return Outputs(self._score(z), z)

    def outputs(self, prepared: Samples) -> Outputs:
        z = self.network.snapshot_of(prepared)
        return Outputs(self._score(z).cpu(), z.cpu())


def usable_stages(run: RunFolder) -> list[RunFolder]:
    run.refuse_seeds()
    if not run.is_occupied():
        raise UserError(
            f"{run.path} holds no run. Give a folder from `camels fit` or `camels train`."
        )
    stages.warn_if_stray(run)
    finished, following = stages.read_chain(run)
    if not finished:
        warnings.warn(f"{run.path} is unfinished, so its last checkpoint is used.", stacklevel=1)
        return [run]
    for pending in (following, run.current().replacement):
        if pending.holds_a_run():
            warnings.warn(
                f"{pending.path} is unfinished, so {finished[-1].path} is used.", stacklevel=1
            )
    return finished


def load_predictor(
    run: Path, stage: RunFolder, device_name: str, backbone: Backbone | None = None
) -> Predictor:
    state = stages.read_model(stage)
    settings, classes = from_stored(state["config"]), state["output_names"]
    Objects(model=backbone).require(settings, "model")
    if backbone is not None and not settings["model"].startswith(FROM_PYTHON):
        raise UserError(f"{run} has our own {settings['model']}, so it takes no model=.")
    weights = state.get("predictor") or state["model"]
    if weights.pop("allowed_outputs", None) is not None:
        warnings.warn(
            f"{run} was trained with task ids (--protocol task), and will do worse without.",
            stacklevel=1,
        )
    device, inputs = resolve_device(device_name), InputFormat(**state["inputs"])
    model_settings, memory = ModelSettings.pick(settings), None
    method = methods.load(settings["method"]) if settings["method"] in methods.NAMES else Method
    convert = functools.partial(method._convert_layers, options=method.Options.pick(settings))
    with seeding.restoring_afterwards(torch.device("cpu")):
        encoder = convert(make_encoder(model_settings, inputs.scaled_shape, backbone))
        with files.loading_state(stage.checkpoint_file):
            width = weights["head.weight"].shape[1]
            network = Classifier(
                encoder, width, len(classes), inputs, model_settings, convert_head=convert
            ).float()
            network.load_state_dict(weights)
            if model_settings.classifier == "prototype":
                memory = ReplayMemory(settings["buffer"], seed=0).to(device)
                memory.load_state_dict(state["method"]["memory"])
    return TrainedPredictor(
        network.to(device).eval(), classes, memory or None, DataSettings.pick(settings)
    )
