import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from camels_ext.rehearsal import Rehearsal

pytestmark = pytest.mark.integrations


def stream(task_labels=False, rows=120):
    """Two experiences of two classes. A row's first number is its class."""
    from avalanche.benchmarks import nc_benchmark

    y = torch.arange(rows) % 4
    data = TensorDataset(torch.cat([y[:, None], torch.randn(rows, 5)], dim=1), y)
    data.targets = y.tolist()
    options = {"task_labels": task_labels, "class_ids_from_zero_in_each_exp": task_labels}
    return nc_benchmark(data, data, 2, shuffle=False, **options).train_stream


def naive(model, rehearsal, *plugins):
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin

    from camels_ext.integrations.avalanche import CamelsPlugin

    return Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.05),
        train_mb_size=10,
        plugins=[*plugins, CamelsPlugin(rehearsal)],
        evaluator=EvaluationPlugin(loggers=[]),
    )


def linear(**options):
    model = nn.Sequential(nn.Linear(6, 40), nn.ReLU(inplace=True), nn.Linear(40, 4))
    return model, Rehearsal(model[0], F.cross_entropy, 20, head=model[1:], **options)


@pytest.mark.parametrize("method", ["camels", "camels-plus"])
def test_experiences_become_tasks_and_the_strategy_sees_only_its_own_batch(method):
    model, rehearsal = linear(method=method, replay_batch=7)
    strategy, rows, seen = naive(model, rehearsal), [], []
    model.register_forward_hook(lambda _, args, output: seen.append(len(output)))
    model[0].register_forward_hook(lambda own, args, _: rows.append(own.training * len(args[0])))
    strategy.train(stream())
    stored = rehearsal.memory.contents()
    assert stored.y.bincount().tolist() == [5] * 4
    assert torch.equal(stored.task_ids, stored.y // 2)
    assert torch.equal(stored.x[:, 0], stored.y.float())
    assert [count for count in rows if count] == [10] * 6 + [17] * 6
    assert set(seen) == {10}
    assert rehearsal.terms["manifold"] + rehearsal.terms["anchor"] > 0
    assert not model[0]._forward_pre_hooks


def test_an_encoder_outside_the_model_is_refused():
    with pytest.raises(RuntimeError, match="never called"):
        naive(nn.Linear(6, 4), linear()[1]).train(stream())


def test_what_a_collate_function_makes_is_what_is_stored():
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.scenarios.task_aware import task_incremental_benchmark
    from avalanche.benchmarks.utils import AvalancheDataset

    def collate(rows):
        tokens, y = zip(*((row[0], row[1]) for row in rows), strict=True)
        padded = pad_sequence([torch.tensor(row) + 1 for row in tokens], batch_first=True)
        return padded, torch.tensor(y), torch.zeros(len(y)).long()

    class Sentences(torch.utils.data.Dataset):
        def __init__(self, label):
            self.label = label

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return [self.label] * (index + 1), self.label

    parts = [AvalancheDataset([Sentences(label)], collate_fn=collate) for label in range(2)]
    model = nn.Sequential(nn.EmbeddingBag(3, 40, mode="sum", padding_idx=0), nn.Linear(40, 2))
    rehearsal = Rehearsal(model[0], F.cross_entropy, 24, head=model[1])
    strategy = naive(model, rehearsal)
    for experience in task_incremental_benchmark(benchmark_from_datasets(train=parts)).train_stream:
        strategy.train(experience)
    stored = rehearsal.memory.contents()
    expected = [[label + 1] * n + [0] * (12 - n) for label in range(2) for n in range(1, 13)]
    assert sorted(stored.x.tolist()) == sorted(expected)
    assert torch.equal(stored.x[:, 0] - 1, stored.y)


@pytest.mark.parametrize("mixed", [False, True])
def test_each_replayed_row_reaches_its_own_head(mixed):
    from avalanche.models import MultiHeadClassifier, MultiTaskModule
    from avalanche.training.plugins import ReplayPlugin

    class Model(MultiTaskModule):
        def __init__(self):
            super().__init__()
            self.features, self.classifier = nn.Linear(6, 40), MultiHeadClassifier(40)

        def forward_single_task(self, x, task_label):
            return self.classifier(self.features(x), task_label)

    def task_loss(z, y, tasks):
        replayed.update(tasks.tolist())
        return F.cross_entropy(model.classifier(z, tasks), y)

    model, replayed = Model(), set()
    rehearsal = Rehearsal(model.features, task_loss, 20)
    # Avalanche's own replay puts both tasks in one batch, and the model then splits it.
    naive(model, rehearsal, *[ReplayPlugin(10)] * mixed).train(stream(task_labels=True))
    stored = rehearsal.memory.contents()
    assert torch.equal(stored.x[:, 0].long(), 2 * stored.task_ids + stored.y)
    assert stored.task_ids.bincount().tolist() == [10, 10]
    assert replayed == {0}


@pytest.mark.parametrize(("boundaries", "size"), [(False, 10), (True, 10), (True, 7)])
def test_an_online_streams_pieces_are_replayed_at_once_and_are_no_tasks(boundaries, size):
    from avalanche.benchmarks.scenarios.online import split_online_stream

    model, rehearsal = linear()
    strategy, manifold = naive(model, rehearsal), []
    for piece in split_online_stream(stream(), size, access_task_boundaries=boundaries):
        strategy.train(piece)
        manifold.append(rehearsal.terms.get("manifold", 0))
    stored = rehearsal.memory.contents()
    assert rehearsal.tasks_done == 2 * boundaries
    assert torch.equal(stored.task_ids, stored.y // 2 * boundaries)
    assert stored.y.bincount().tolist() == [5] * 4
    assert min(manifold[2:]) > 0
