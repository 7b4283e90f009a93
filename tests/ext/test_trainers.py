"""`RehearsalMixin` in Trainer, SFTTrainer and SentenceTransformerTrainer."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from camels_ext.rehearsal import Rehearsal
from support import trainer_steps
from support.hugging_face import batch, language_model, texts, weights_of
from support.processes import finish, start
from support.trainer_steps import KINDS, model_for, trainer_for, update

pytestmark = pytest.mark.integrations


def assert_alike(found, wanted):
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


def own_loss(output, labels):
    return output.loss


def loss_by_hand(output, labels):
    return F.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:])


@pytest.mark.parametrize("kind", KINDS)
def test_the_anchor_adds_to_the_stock_update_however_it_is_accumulated(tmp_path, kind):
    stock, _ = update(kind, tmp_path, weight=None, size=8)
    assert_alike(update(kind, tmp_path, weight=0.0, size=2)[0], stock)
    whole, log = update(kind, tmp_path, weight=1.0, size=8)
    assert (whole - stock).norm() > 0.1 * stock.norm()
    in_parts, parts_log = update(kind, tmp_path, weight=1.0, size=2, gradient_checkpointing=True)
    assert_alike(in_parts, whole)
    assert parts_log["rehearsal/anchor"] == pytest.approx(log["rehearsal/anchor"], rel=1e-4)
    assert log["rehearsal/anchor"] > 1e-4


def test_the_anchor_can_share_the_steps_backward_pass_as_deepspeed_needs(tmp_path):
    from camels_ext.integrations.transformers import RehearsalMixin

    expected, _ = update("Trainer", tmp_path, weight=1.0, size=2)
    with mock.patch.object(RehearsalMixin, "_has_one_backward_pass", True):
        assert_alike(update("Trainer", tmp_path, weight=1.0, size=2)[0], expected)


def test_two_processes_take_the_step_of_one(tmp_path):
    tests = Path(trainer_steps.__file__).parents[1]
    finish(start("-m", trainer_steps.__name__, tmp_path, ranks=2, cwd=tests))
    for kind in KINDS:
        wanted, log = update(kind, tmp_path, weight=1.0, size=8)
        for rank in (0, 1):
            found, own_log = torch.load(tmp_path / f"{rank}.pt")[kind]
            assert_alike(found, wanted)
            assert own_log["rehearsal/anchor"] == pytest.approx(log["rehearsal/anchor"], rel=1e-4)


@pytest.mark.parametrize("task_loss", [own_loss, loss_by_hand])
def test_a_first_task_takes_the_stock_update_on_rows_of_unequal_length(tmp_path, task_loss):
    def weights(size, task_loss=None):
        model = language_model("Llama", dropout=0.0)
        rehearsal, before = task_loss and Rehearsal(model, task_loss, 4), weights_of(model)
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        trainer_for("Trainer", model, tmp_path, rehearsal, **sizes).train()
        return weights_of(model) - before

    assert_alike(weights(1, task_loss), weights(8))


@pytest.mark.parametrize("task_loss", [own_loss, loss_by_hand])
@pytest.mark.parametrize("loop", ["Trainer", "SFTTrainer", "labels in x", "labels in both", "loss"])
def test_text_from_a_collator_is_replayed_wherever_a_loop_puts_the_labels(
    tmp_path, loop, task_loss
):
    model, stored, new = language_model("Llama", dropout=0.0), batch(texts(6, 4)), batch(texts(9))
    rehearsal = Rehearsal(model, task_loss, 4, method="camels-plus")
    rehearsal.end_task([stored])
    if loop == "loss":
        assert rehearsal.loss().item() == pytest.approx(model(**stored).loss.item(), rel=1e-4)
        return
    if loop in KINDS:
        trainer_for(loop, model, tmp_path, rehearsal).train()
    else:
        rehearsal.collect(new, new["labels"] if loop == "labels in both" else None)
        assert rehearsal.observe(new, new["labels"]).isfinite()
        rehearsal.end_task()
    rehearsal.end_task([batch(texts(3, seed=5))])
    x, y, _, tasks = rehearsal.memory.contents()
    assert tasks.unique().tolist() == [0, 1, 2]
    assert torch.equal(y, x["input_ids"].where(x["attention_mask"] == 1, -100))


@pytest.mark.parametrize("strategy", ["end", "every_save", "checkpoint", "all_checkpoints"])
@pytest.mark.parametrize("kind", ["Trainer", "SentenceTransformerTrainer"])
def test_no_upload_holds_a_sample(tmp_path, kind, strategy):
    from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

    def holds_samples(folder, ignore_patterns):
        names = [str(f.relative_to(folder)) for f in Path(folder).rglob("*") if f.is_file()]
        sent = filter_repo_objects(names, ignore_patterns=ignore_patterns)
        return any(b"tasks_done" in Path(folder, name).read_bytes() for name in sent)

    def upload_folder(folder_path, ignore_patterns=None, **_):
        uploads.append(holds_samples(folder_path, ignore_patterns))
        return mock.MagicMock()

    model, out, uploads = model_for(kind, tmp_path), tmp_path / "out", []
    rehearsal = Rehearsal(model, None, 4)
    rehearsal.end_task([texts(4) if hasattr(model, "encode") else batch(texts(4))])
    (out / "earlier").mkdir(parents=True)
    torch.save(rehearsal.state_dict(), out / "earlier" / "rehearsal.pt")
    client = mock.MagicMock(upload_folder=upload_folder)
    saving = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    saving |= {"push_to_hub": True, "hub_strategy": strategy, "hub_always_push": True}
    with (
        mock.patch("transformers.trainer.hf_api", return_value=client),
        mock.patch("transformers.Trainer._finish_current_push"),
    ):
        trainer = trainer_for(kind, model, out, rehearsal, **saving)
        trainer.create_model_card = mock.Mock()
        with pytest.warns(UserWarning, match="holds samples, so it was moved"):
            trainer.train()
        trainer.save_model(str(out / "final"))
    assert uploads == [False] * {"end": 1, "every_save": 4}.get(strategy, 7)
    assert not holds_samples(out / "final", None)
    assert not holds_samples(out, DEFAULT_IGNORE_PATTERNS)  # as an upload by hand would go
    kept = sorted(file.name[:12] for file in (out / "_rehearsal").rglob("*.pt"))
    assert kept[:2] == ["checkpoint-2", "checkpoint-3"]
    assert len(kept) == 3


def test_an_anchor_resumes_from_a_checkpoint_that_was_published(tmp_path):
    def train(folder, **options):
        model = language_model("Llama", dropout=0.0)
        rehearsal = Rehearsal(model, None, 4)
        rehearsal.end_task([batch(texts(4, 6))])
        saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1}
        trainer_for("Trainer", model, folder, rehearsal, **saving).train(**options)
        return weights_of(model)

    whole = train(tmp_path / "first")
    moved = (tmp_path / "first" / "checkpoint-1").rename(tmp_path / "last-checkpoint")
    assert_alike(train(tmp_path / "second", resume_from_checkpoint=str(moved)), whole)


def test_a_batch_with_no_label_leaves_the_weights_finite(tmp_path):
    def collate(some):
        x = batch(some)
        return x | {"labels": x["labels"].fill_(-100)} if x["labels"].shape[1] < 5 else x

    model = language_model("Llama")
    rehearsal = Rehearsal(model, loss_by_hand, 4, method="camels-plus")
    rehearsal.end_task([batch(texts(6, 4))])
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    trainer = trainer_for("Trainer", model, tmp_path, rehearsal, **sizes)
    trainer.data_collator, before = collate, weights_of(model)
    trainer.train()
    assert 0 < (weights_of(model) - before).norm() < 100


def test_a_head_learns_on_a_frozen_trunk(tmp_path):
    model = language_model("Llama")
    model.base_model.requires_grad_(False)
    rehearsal, before = Rehearsal(model, None, 4), weights_of(model.lm_head)
    rehearsal.end_task([batch(texts(6, 4))])
    trainer_for("Trainer", model, tmp_path, rehearsal).train()
    assert not torch.equal(weights_of(model.lm_head), before)


@pytest.mark.parametrize("typed", ["stored", "new"])
def test_token_types_may_come_with_only_one_of_the_collators(typed):
    model, batches = language_model("Bert"), {"stored": batch(texts(6, 4)), "new": batch(texts(9))}
    batches[typed]["token_type_ids"] = torch.zeros_like(batches[typed]["input_ids"])
    rehearsal = Rehearsal(model.eval(), own_loss, 4, method="camels-plus")
    rehearsal.end_task([batches["stored"]])
    rehearsal.observe(batches["new"], batches["new"]["labels"])
    assert rehearsal.terms["anchor"] < 1e-10
    rehearsal.end_task()
    assert len(rehearsal.memory) == 3


def test_the_mixin_must_come_first():
    from transformers import Trainer

    from camels_ext.integrations.transformers import RehearsalMixin

    with pytest.raises(TypeError, match="RehearsalMixin before the trainer"):
        type("Wrong", (Trainer, RehearsalMixin), {})
