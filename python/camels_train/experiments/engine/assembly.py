"""Putting a trainer together from a run's settings and data."""

import functools

import torch

from camels_train import seeding
from camels_train.config.settings import CONVOLUTIONAL, shown
from camels_train.data import Dataset
from camels_train.distributed import ALONE, Ranks
from camels_train.errors import UserError
from camels_train.experiments.augment import crop_and_flip
from camels_train.experiments.engine.trainer import Trainer
from camels_train.experiments.methods.base import set_up
from camels_train.experiments.methods.er_ace import AsymmetricReplay
from camels_train.experiments.methods.icarl import Icarl
from camels_train.experiments.methods.memory_method import MemoryMethod
from camels_train.experiments.models.backbones import Backbone, make_encoder, probe
from camels_train.experiments.models.classifier import Classifier
from camels_train.experiments.resolution import Config
from camels_train.experiments.scenarios import build_scenario


def _check_fit(config: Config, dataset: Dataset) -> None:
    training, method = config.training, config.method
    needs_images = {
        "--scenario rotated": config.scenario.scenario == "rotated",
        f"--model {config.model.model}": config.model.model in CONVOLUTIONAL,
        f"--augment {training.augment}": training.augment != "none",
    }
    for option, is_used in needs_images.items():
        if is_used and len(dataset.inputs.shape) != 3:
            raise UserError(
                f"{option} needs images as (channels, height, width), and "
                f"{shown(config.data.data)} has samples of shape {dataset.inputs.shape}."
            )
    scenario = config.scenario.scenario
    needs_classes = {
        "--scenario split": scenario == "split",
        "--protocol task": config.scenario.protocol == "task",
        f"--method {shown(training.method)}": issubclass(method, AsymmetricReplay | Icarl),
        "--classifier prototype": config.model.classifier == "prototype",
    }
    for option, is_used in needs_classes.items():
        if is_used and dataset.inputs.target:
            raise UserError(f"{option} needs classes, so it cannot have --target regression.")
    if dataset.in_time_order and scenario != "given":
        raise UserError(f"Data in time order is cut into stages, not by --scenario {scenario}.")
    if dataset.inputs.has_categories and scenario == "permuted":
        raise UserError("--scenario permuted needs numbers alone, and the table has categories.")
    if training.stream and method.restarts:
        raise UserError(
            f"--method {shown(training.method)} needs the tasks, so it has no --stream."
        )
    has_memory = issubclass(method, MemoryMethod) and config.settings["buffer"] > 0
    if config.model.classifier == "prototype" and not has_memory:
        raise UserError("--classifier prototype needs a method with a memory, and a --buffer.")


def assemble(
    config: Config,
    dataset: Dataset,
    device: torch.device,
    backbone: Backbone | None = None,
    ranks: Ranks = ALONE,
) -> Trainer:
    """Seeds the global generators, which the training then goes on to draw from."""
    _check_fit(config, dataset)
    seed = config.training.seed
    scenario = build_scenario(config.scenario, dataset, shown(config.data.data), seed)
    seeding.seed_globally(seed, "weights", device)
    convert = functools.partial(config.method._convert_layers, options=config.options)
    encoder = convert(make_encoder(config.model, dataset.inputs.scaled_shape, backbone)).to(device)
    examples = dataset.train.take(torch.tensor([0, len(dataset.train) - 1])).x.to(device)
    width, same_in_eval = probe(encoder, dataset.inputs.scaled(examples))
    model = Classifier(
        encoder,
        width,
        scenario.outputs,
        dataset.inputs,
        config.model,
        scenario.allowed_outputs,
        same_in_eval,
        convert,
    ).to(device)
    augmentation = crop_and_flip if config.training.augment == "crop-flip" else None
    method = config.method(model, config.options, seed, augmentation)
    set_up(method)
    by_prototypes = config.model.classifier == "prototype"
    return Trainer(config.training, scenario, method, by_prototypes, ranks, dataset.sizes)
