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


@pytest.fixture
def stopped_early(models, tmp_path):
    """The checkpoints of a fit whose first epoch was its best, and whose second was its last."""
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    class Worsening(models.Model):
        def validation_step(self, batch):
            self.log("error", float(self.current_epoch))

    callbacks = [EarlyStopping("error", patience=1), ModelCheckpoint(tmp_path, save_top_k=-1)]
    trainer = models.trainer(barebones=False, logger=False, max_epochs=9, callbacks=callbacks)
    model = Worsening()
    trainer.fit(model, models.loader(0), models.loader(0))
    assert model.rehearsal.tasks_done == 1
    best, last = sorted(tmp_path.glob("*.ckpt"))
    return {"best": best, "last": last}


@pytest.mark.parametrize(("which", "tasks_done"), [("best", 0), ("last", 1)])
def test_a_new_task_begins_from_any_checkpoint(models, stopped_early, which, tasks_done):
    model, checkpoint = models.Model(), torch.load(stopped_early[which])
    model.load_state_dict(checkpoint["state_dict"])
    model.rehearsal.load_state_dict(checkpoint["callbacks"]["CamelsCallback"])
    assert model.rehearsal.tasks_done == tasks_done
    models.trainer(max_epochs=1).fit(model, models.loader(2))
    _, y, _, tasks = model.rehearsal.memory.contents()
    assert y.bincount().tolist() == [3] * 4
    assert torch.equal(tasks, y // 2)
    assert model.rehearsal.terms["manifold"] > 0


def test_a_fit_that_was_stopped_resumes_within_its_task(models, stopped_early):
    model = models.Model()
    models.trainer(max_epochs=3).fit(model, models.loader(0), ckpt_path=stopped_early["last"])
    assert model.rehearsal.tasks_done == 1
    assert "replay" not in model.rehearsal.terms
