"""Whole epochs of Permuted MNIST: the trainer beside Avalanche, and at ten times the size.

Needs avalanche-lib. Each contender learns one task untimed, so that its memory is full.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from camels_train.experiments.engine import evaluation
from camels_train.experiments.engine.assembly import assemble
from camels_train.experiments.engine.trainer import Trainer
from camels_train.experiments.runs.planning import make_plan
from camels_train.experiments.runs.request import Objects

Epoch = Callable[[], object]
_LAPS = 5


def _trainer(settings: dict[str, Any], copies: int = 1) -> Trainer:
    plan = make_plan(settings, Objects())
    dataset = plan.dataset
    if copies > 1:
        rows = torch.arange(len(dataset.train)).repeat(copies)
        dataset = replace(dataset, train=dataset.train.take(rows))
    return assemble(plan.config, dataset, torch.device("cpu"))


def ours(settings: dict[str, Any]) -> Epoch:
    trainer = _trainer(settings)
    trainer.method.end_task(trainer.scenario.tasks[0].train(), 0)
    return lambda: trainer._train_epoch(trainer.scenario.tasks[1].train(), 1, 0, lambda *_: None)


def avalanche(settings: dict[str, Any]) -> Epoch:
    """As Avalanche's own example has it: its benchmark, with its transforms, and its plugin."""
    from avalanche.benchmarks.classic import PermutedMNIST
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin

    trainer = _trainer(settings)
    model, training, memory = trainer.model, trainer.settings, trainer.method.options
    model.embed.inputs = replace(model.embed.inputs, scale=1)  # its transforms do the scaling
    stream = PermutedMNIST(2, seed=0, dataset_root=settings["data_dir"]).train_stream
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), training.lr, fused=True),
        train_mb_size=training.batch_size,
        train_epochs=0,
        plugins=[ReplayPlugin(memory.buffer, training.batch_size, memory.replay_batch)],
        evaluator=EvaluationPlugin(loggers=[]),
    )
    strategy.train(stream[0])
    strategy.train_epochs = 1
    return lambda: strategy.train(stream[1])


def _seconds(epoch: Epoch) -> float:
    started = time.perf_counter()
    epoch()
    return time.perf_counter() - started


def compare(settings: dict[str, Any]) -> None:
    epochs = {name: ours(settings | {"method": name}) for name in ("er", "camels", "camels-plus")}
    rival = avalanche(settings)
    times: dict[str, list[float]] = {name: [] for name in (*epochs, "Avalanche")}
    for _ in range(_LAPS):
        times["Avalanche"].append(_seconds(rival))
        for name in [*epochs] * 3:
            times[name].append(_seconds(epochs[name]))
    medians = {name: statistics.median(laps) for name, laps in times.items()}
    print("| epoch | seconds | over er | speed over Avalanche |\n| --- | --- | --- | --- |")
    for name, seconds in medians.items():
        over_er = seconds / medians["er"]
        if name in epochs:
            # The machine's speed drifts by more than these differ, so neighbours are compared.
            pairs = zip(times[name], times["er"], strict=True)
            over_er = statistics.median(own / er for own, er in pairs)
        print(f"| {name} | {seconds:.2f} | {over_er:.2f} | {medians['Avalanche'] / seconds:.1f}x |")


def _whole_run(settings: dict[str, Any], copies: int) -> str:
    torch.set_flush_denormal(True)
    trainer = _trainer(settings, copies)
    score, scoring = evaluation.scores, []

    def timed_score(*arguments: Any) -> list[float]:
        started = time.perf_counter()
        row = score(*arguments)
        scoring.append(time.perf_counter() - started)
        return row

    with mock.patch.object(evaluation, "scores", timed_score):
        training = _seconds(lambda: trainer.run(lambda *_: None, lambda: None)) - sum(scoring)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    work = f"{trainer.history.steps_done} | {len(scoring) ** 2}"
    return f"{work} | {training:.1f} | {sum(scoring):.1f} | {peak:.0f}"


def scale(settings: dict[str, Any]) -> None:
    usual = settings | {"tasks": 3, "epochs": 1, "task_shares": "0.25"}
    print("| run | steps | test sets scored | training, s | scoring, s | peak memory, MiB |")
    print("| --- " * 6 + "|")
    for name, changes, copies in [
        ("usual", {}, 1),
        ("10x tasks", {"tasks": 30}, 1),
        ("10x buffer", {"buffer": 6000}, 1),
        ("10x data", {}, 10),
    ]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"| {name} | {pool.apply(_whole_run, (usual | changes, copies))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="data")
    shared = {"data": "mnist", "data_dir": parser.parse_args().data_dir, "tasks": 2}
    torch.set_flush_denormal(True)
    scale(shared)
    compare(shared)
