"""What a run measured."""

import importlib.metadata
from statistics import fmean
from typing import Any

import torch

from camels_train import metrics
from camels_train.experiments.engine import evaluation, shifts
from camels_train.experiments.engine.trainer import Trainer
from camels_train.experiments.migration import RESULTS_VERSION
from camels_train.experiments.runs import paths


def collect(
    trainer: Trainer, description: dict[str, Any], backend: dict[str, str], in_time_order: bool
) -> dict[str, Any]:
    history, scenario = trainer.history, trainer.scenario
    record = {
        "format_version": RESULTS_VERSION,
        "config": description["config"],
        **backend,
        "versions": {name: importlib.metadata.version(name) for name in ("camels-ext", "torch")},
        "threads": torch.get_num_threads(),
        "processes": trainer.ranks.size,
        "seconds": history.seconds,
        "digests": description["digests"],
        "parent": description["parent"],
        "earlier_tasks": history.earlier_tasks,
        "task_names": [task.name for task in scenario.tasks],
        "output_names": scenario.output_names,
        trainer.measure.matrix: history.scores,
        **metrics.summarise(history.scores, trainer.measure),
        "diagnostics": history.diagnostics,
        "losses": history.losses,
    }
    if in_time_order:
        record[trainer.measure.ahead] = fmean(row[task] for task, row in enumerate(history.scores))
    if trainer.settings.stream:
        record["boundaries"] = shifts.score_boundaries(
            history.task_ends[:-1], history.detected_shifts
        )
    return paths.shortened(record)


def probe_embeddings(trainer: Trainer) -> dict[str, Any]:
    """What the report draws."""
    tests = [task.test for task in trainer.scenario.tasks]
    return {
        "expert": trainer.history.expert_embeddings,
        "final": [evaluation.embed_probe(trainer.predictor, test) for test in tests],
        "labels": [evaluation.probe(test).classes for test in tests],
    }
