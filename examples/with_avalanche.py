"""Avalanche's Naive strategy with the CAMELS plugin. Needs the [avalanche] extra."""

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import TensorDataset

from camels_ext.integrations.avalanche import CamelsPlugin
from camels_ext.rehearsal import Rehearsal
from digits import accuracy, make_encoder, split_digits


def main(capacity: int = 200, epochs: int = 10) -> float:
    torch.manual_seed(0)
    tasks, test = split_digits()
    # Avalanche's strategies take batches of (x, y, task label).
    labelled = [TensorDataset(*task.tensors, torch.zeros(len(task)).long()) for task in tasks]
    benchmark = benchmark_from_datasets(train=[AvalancheDataset([task]) for task in labelled])
    encoder, head, criterion = make_encoder(), nn.Linear(64, 10), nn.CrossEntropyLoss()
    model = nn.Sequential(encoder, head)
    rehearsal = Rehearsal(encoder, criterion, capacity, method="camels-plus", head=head)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=3e-3),
        criterion=criterion,
        train_mb_size=32,
        train_epochs=epochs,
        plugins=[CamelsPlugin(rehearsal)],
        evaluator=EvaluationPlugin(loggers=[]),
    )
    for experience in benchmark.train_stream:
        strategy.train(experience)
    return accuracy(model, test)


if __name__ == "__main__":
    print(f"Accuracy on all tasks: {main():.1%}, and {main(capacity=0):.1%} with no memory")
