import itertools
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from support.processes import finish, start

pytestmark = pytest.mark.integrations


@pytest.fixture
def models():
    from support import lightning_models

    return lightning_models


def assert_stored_from(model, classes):
    """Every stored row is one that a training step was given, with its label."""
    x, y, *_ = model.rehearsal.memory.contents()
    assert set(map(tuple, x.tolist())) <= model.trained_on
    assert torch.equal(x[:, 0].long(), y)
    assert y.bincount().tolist() == [model.rehearsal.memory.capacity // classes] * classes


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 5}])
def test_the_last_checkpoint_holds_the_finished_task(models, tmp_path, limit):
    def fit(model, **options):
        trainer = models.trainer(barebones=False, default_root_dir=tmp_path, logger=False, **limit)
        trainer.fit(model, models.loader(0), **options)
        return trainer.checkpoint_callback.best_model_path

    trained, restored = models.Model(), models.Model()
    fit(restored, ckpt_path=fit(trained))
    assert trained.rehearsal.tasks_done == restored.rehearsal.tasks_done == 1
    torch.testing.assert_close(*(each.rehearsal.memory.contents() for each in (trained, restored)))


@pytest.mark.parametrize("observes", [True, False])
@pytest.mark.parametrize(
    "precision", ["32-true", "64-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed"]
)
def test_what_the_hooks_and_the_precision_made_of_a_batch_is_stored(models, precision, observes):
    class Hooked(models.Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return torch.cat([batch[0][:, :1], batch[0][:, 1:] / 4], dim=1), batch[1]

    model = Hooked(observes)
    for first in (0, 2):
        models.trainer(max_epochs=2, precision=precision).fit(model, models.loader(first))
    assert_stored_from(model, classes=4)
    assert all(term.isfinite() for term in model.rehearsal.terms.values())
    assert model.rehearsal.terms["manifold"] > 0
    if "mixed" in precision:
        x, _, z_ref, tasks = model.rehearsal.memory.contents()
        torch.testing.assert_close(z_ref[tasks == 1], model.encoder(x[tasks == 1]))


@pytest.mark.parametrize("observes", [True, False])
@pytest.mark.parametrize("form", ["list", "dict", "unequal", "endless"])
def test_several_or_endless_loaders(models, form, observes):
    from lightning.pytorch.utilities import CombinedLoader

    class Several(models.Model):
        def training_step(self, batch):
            parts = batch.values() if isinstance(batch, dict) else batch
            return sum(models.Model.training_step(self, part) for part in parts if part)

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.chain.from_iterable(
                models.rows(2 * (n % 2), 2) for n in itertools.count()
            )

    one, other = models.loader(0), models.loader(2, count=16)
    data = {
        "list": [one, other],
        "dict": {"a": one, "b": other},
        "unequal": CombinedLoader([one, other], mode="max_size"),
        "endless": [DataLoader(Endless(), 8)],
    }[form]
    model = Several(observes)
    models.trainer(max_steps=6).fit(model, data)
    assert model.rehearsal.tasks_done == 1
    assert_stored_from(model, classes=4)


def test_the_memory_comes_back_from_forked_and_spawned_workers(models, tmp_path):
    finish(start(Path(models.__file__), tmp_path / "found.pt"))
    tasks_done, (x, y, z_ref, tasks), z = torch.load(tmp_path / "found.pt")
    assert tasks_done == 2
    assert y.bincount().tolist() == [3] * 4
    assert torch.equal(x[:, 0].long(), y)
    torch.testing.assert_close(z_ref[tasks == 1], z[tasks == 1])


def test_evaluating_an_earlier_checkpoint_leaves_the_memory(models, tmp_path):
    model, trainer = models.Model(), models.trainer(max_epochs=1)
    model.test_step = lambda batch: None
    trainer.fit(model, models.loader(0))
    trainer.save_checkpoint(tmp_path / "earlier.ckpt")
    models.trainer(max_epochs=1).fit(model, models.loader(2))
    trainer.test(model, models.loader(0), ckpt_path=tmp_path / "earlier.ckpt")
    assert model.rehearsal.tasks_done == 2
    assert_stored_from(model, classes=4)
