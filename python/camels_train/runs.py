"""One run from start to finish: data, training, checkpoints and results."""

import dataclasses
import importlib.metadata
from typing import Any

import torch

from camels_train import evaluation, metrics, stream
from camels_train.config import Config, flag
from camels_train.data import load_dataset
from camels_train.devices import describe_backend, resolve_device
from camels_train.errors import UserError
from camels_train.scenarios import build_scenario
from camels_train.storage import RunFolder
from camels_train.training import OnProgress, Trainer

# Settings that may change when a run is resumed, as they leave the experiment the same.
_FREE_ON_RESUME = {"data_dir", "device"}


def check_same_settings(config: Config, stored: dict[str, Any], folder: RunFolder) -> None:
    before = dataclasses.asdict(Config(**stored))
    differences = [
        f"{flag('set' if name == 'options' else name)} was {before[name]} and is now {value}"
        for name, value in dataclasses.asdict(config).items()
        if value != before[name] and name not in _FREE_ON_RESUME
    ]
    if differences:
        raise UserError(
            f"{folder.path} holds a run with other settings: {'; '.join(differences)}. "
            "Restore them, or choose another --out."
        )


def run(config: Config, folder: RunFolder, resume: bool, on_progress: OnProgress) -> dict[str, Any]:
    """Trains into ``folder``, replacing any run there unless ``resume``. Returns the results."""
    # Adam's moments for idle weights decay into subnormal numbers, which are slow to compute with.
    torch.set_flush_denormal(True)
    device = resolve_device(config)
    backend = describe_backend(config, device)
    checkpoint = folder.read_checkpoint() if resume and folder.holds_a_run() else None
    if checkpoint is not None:
        check_same_settings(config, checkpoint["config"], folder)
    dataset = load_dataset(config)
    scenario = build_scenario(config, dataset)
    trainer = Trainer(config, dataset, scenario, device)
    if checkpoint is None:
        folder.create()
    else:
        trainer.load_state_dict(checkpoint)

    settings = {"config": dataclasses.asdict(config)}
    trainer.run(on_progress, lambda: folder.write_checkpoint(settings | trainer.state_dict()))
    history = trainer.history
    results = {
        **settings,
        **backend,
        "versions": {name: importlib.metadata.version(name) for name in ("camels-ext", "torch")},
        "threads": torch.get_num_threads(),
        "seconds": history.seconds,
        "task_names": [task.name for task in scenario.tasks],
        "output_names": scenario.output_names,
        "accuracy_matrix": history.accuracy_matrix,
        **metrics.summarise(history.accuracy_matrix),
        "diagnostics": history.diagnostics,
        "losses": history.losses,
    }
    if config.stream:
        true = history.task_ends[:-1]
        results["boundaries"] = stream.score_boundaries(true, history.detected_shifts)
    folder.write_embeddings(
        {
            "expert": history.expert_embeddings,
            "final": [evaluation.embed_probe(trainer.model, task.test) for task in scenario.tasks],
            "labels": [evaluation.probe(task.test).y for task in scenario.tasks],
        }
    )
    folder.write_results(results)
    return results
