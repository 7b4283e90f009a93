import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from camels_ext.rehearsal import Rehearsal
from digits import split_digits

pytestmark = pytest.mark.integrations


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 7}])
def test_lightnings_last_checkpoint_holds_the_finished_task(tmp_path, limit):
    import lightning

    from with_lightning import Model

    def fit(model, **options):
        trainer = lightning.Trainer(
            default_root_dir=tmp_path, logger=False, enable_progress_bar=False, devices=1, **limit
        )
        trainer.fit(model, DataLoader(split_digits()[0][0], batch_size=64), **options)
        return trainer.checkpoint_callback.best_model_path

    trained, restored = Model(capacity=20), Model(capacity=20)
    fit(restored, ckpt_path=fit(trained))
    assert trained.rehearsal.tasks_done == restored.rehearsal.tasks_done == 1
    assert torch.equal(
        trained.rehearsal.memory.contents().x, restored.rehearsal.memory.contents().x
    )


def avalanche_run(model, rehearsal):
    from avalanche.benchmarks import nc_benchmark
    from avalanche.training import Naive

    from camels_ext.integrations.avalanche import CamelsPlugin

    data = split_digits()[1]
    data.targets = data.tensors[1].tolist()
    benchmark = nc_benchmark(data, data, n_experiences=2, task_labels=False, shuffle=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    plugins = [CamelsPlugin(rehearsal)]
    strategy = Naive(model=model, optimizer=optimizer, train_mb_size=64, plugins=plugins)
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream)


def test_avalanches_experiences_become_tasks():
    model = nn.Sequential(nn.Linear(64, 40), nn.Linear(40, 10))
    rehearsal = Rehearsal(model[0], lambda z, y: F.cross_entropy(model[1](z), y), capacity=20)
    avalanche_run(model, rehearsal)
    stored = rehearsal.memory.contents()
    assert stored.y.bincount().tolist() == [2] * 10
    assert torch.equal(stored.task_ids, stored.y // 5)
    assert rehearsal.terms["manifold"] > 0
    assert not model[0]._forward_hooks


def test_avalanche_with_an_encoder_outside_the_model_is_refused():
    with pytest.raises(RuntimeError, match="never called"):
        avalanche_run(nn.Linear(64, 10), Rehearsal(nn.Linear(64, 8), F.cross_entropy, 4))
