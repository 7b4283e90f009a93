"""Trainer, PEFT and Accelerate, on small models with random weights."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from camels_ext.rehearsal import Rehearsal
from support.hugging_face import PAD, classifier, tokenizer
from support.states import assert_same

pytestmark = pytest.mark.integrations


def sentences(first):
    """Sixteen of different lengths, whose tokens give their class."""
    labels = [first + n % 2 for n in range(16)]
    return [{"input_ids": [10 + y] * (n + 2), "labels": y} for n, y in enumerate(labels)]


def rehearsal_of(model, method="camels-plus"):
    options = {"head": lambda output: output.logits, "replay_batch": 4, "seed": 0}
    return Rehearsal(model, F.cross_entropy, 12, method=method, **options)


def trainer(rehearsal, data, folder, side="right", collator=None, **arguments):
    from transformers import DataCollatorWithPadding, TrainingArguments

    from camels_ext.integrations.transformers import CamelsTrainer

    usual = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "save_strategy": "no"}
    return CamelsTrainer(
        rehearsal.encoder,
        TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **usual | arguments),
        collator or DataCollatorWithPadding(tokenizer(side)),
        data,
        rehearsal=rehearsal,
    )


def unpadded(x):
    pairs = zip(x["input_ids"], x["attention_mask"], strict=True)
    return [ids[mask == 1].tolist() for ids, mask in pairs]


@pytest.mark.parametrize(
    ("kind", "side", "arguments"),
    [
        ("Roberta", "right", {"bf16": True}),
        ("Roberta with LoRA", "right", {"gradient_accumulation_steps": 2}),
        ("Llama", "left", {}),
    ],
)
def test_the_trainer_replays_what_it_trained_on(tmp_path, kind, side, arguments):
    from peft import LoraConfig, get_peft_model

    model, seen = classifier(kind.split()[0]), []
    model.base_model.register_forward_pre_hook(
        lambda own, args, x: seen.append({"input_ids": args[0]} | x if args else x),
        with_kwargs=True,
    )
    if "LoRA" in kind:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2))
    rehearsal = rehearsal_of(model)
    trainer(rehearsal, sentences(0), tmp_path, side, **arguments).train()
    assert rehearsal.drift().embeddings < 1e-9
    x, _, z_ref, _ = rehearsal.memory.contents()
    with torch.no_grad():  # in float32, and each without any padding
        forward = vars(model.eval()).get("_original_forward", model.forward)
        alone = [forward(torch.tensor([ids]), output_hidden_states=True) for ids in unpadded(x)]
    expected = torch.cat([output.hidden_states[-1].mean(dim=1) for output in alone])
    torch.testing.assert_close(z_ref, expected, rtol=1e-4, atol=1e-4)

    seen.clear()
    second = trainer(rehearsal, sentences(2), tmp_path, side, **arguments)
    second.train()
    first_task = [row["input_ids"] for row in sentences(0)]
    assert [ids in first_task for ids in unpadded(seen[0])] == [False] * 4 + [True] * 4
    assert (seen[0]["input_ids"] == PAD).equal(seen[0]["attention_mask"] == 0)
    assert seen[0]["attention_mask"][:, 0 if side == "right" else -1].all()
    x, y, *_ = rehearsal.memory.contents()
    assert [ids[0] - 10 for ids in unpadded(x)] == y.tolist()
    assert y.bincount().tolist() == [3] * 4
    assert second.evaluate(sentences(0))["eval_loss"] > 0
    assert not rehearsal.is_within_a_task


def test_accumulating_gives_the_step_of_the_whole_batch(tmp_path):
    def weights(batch):
        rehearsal = rehearsal_of(classifier(dropout=0.0), "er")
        rehearsal.end_task([tokenizer().pad(sentences(0)[:4], return_tensors="pt")])
        steps = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 16 // batch}
        plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
        trainer(rehearsal, sentences(2), tmp_path, **steps, **plain).train()
        return list(rehearsal.encoder.parameters())

    torch.testing.assert_close(weights(4), weights(16))


def test_resuming_brings_back_the_memory_and_what_was_collected(tmp_path):
    whole, resumed = rehearsal_of(classifier()), rehearsal_of(classifier())
    trainer(whole, sentences(0), tmp_path).train()
    trainer(whole, sentences(2), tmp_path, save_strategy="steps", save_steps=3).train()
    again = trainer(resumed, sentences(2), tmp_path)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_same(resumed.state_dict(), whole.state_dict())
    again.train(resume_from_checkpoint=True)
    assert_same(resumed.state_dict(), whole.state_dict())
    (state,) = tmp_path.rglob("checkpoint-8.pt")
    state = state.rename(tmp_path / "elsewhere.pt")
    with pytest.raises(FileNotFoundError, match=r"state for .*checkpoint-8 is missing"):
        again.train(resume_from_checkpoint=True)
    state.rename(tmp_path / "checkpoint-8" / "rehearsal.pt")  # where version 0.2.0 kept it
    older = rehearsal_of(classifier())
    trainer(older, sentences(2), tmp_path).train(resume_from_checkpoint=True)
    assert_same(older.state_dict(), whole.state_dict())


def test_a_language_model_keeps_its_own_loss(tmp_path):
    from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling

    model = AutoModelForCausalLM.from_config(classifier("Llama").config)
    rehearsal = Rehearsal(model, lambda output, labels: output.loss, 8)
    collator = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    for first in (0, 2):
        data = [{"input_ids": row["input_ids"]} for row in sentences(first)]
        trainer(rehearsal, data, tmp_path, collator=collator).train()
    x, y, _, tasks = rehearsal.memory.contents()
    assert tasks.bincount().tolist() == [4, 4]
    assert torch.equal(y, x["input_ids"].where(x["attention_mask"] == 1, -100))
    assert rehearsal.terms["manifold"] > 0


def test_without_a_task_loss_the_trainer_only_anchors(tmp_path):
    def drift(weight):
        rehearsal = Rehearsal(classifier(), None, 16, lambda_anchor=weight)
        rehearsal.end_task([tokenizer().pad(sentences(0), return_tensors="pt")])
        trainer(rehearsal, sentences(2), tmp_path, learning_rate=3e-3).train()
        assert rehearsal.tasks_done == 1
        return rehearsal.drift().embeddings

    assert drift(50.0) < drift(0.0) / 2


def test_accelerate_trains_in_bfloat16_and_references_stay_in_float32():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    encoder = Accelerator(cpu=True, mixed_precision="bf16").prepare(nn.Linear(6, 40))
    AcceleratorState._reset_state(reset_partial_state=True)
    rehearsal, x = Rehearsal(encoder, F.cross_entropy, 8), torch.randn(8, 6)
    rehearsal.observe(x, torch.arange(8) % 2).backward()
    rehearsal.end_task()
    stored = rehearsal.memory.contents()
    exact = F.linear(stored.x, encoder.weight, encoder.bias)
    assert sorted(stored.x.tolist()) == sorted(x.tolist())
    torch.testing.assert_close(stored.z_ref, exact)
    assert (encoder(stored.x) - exact).abs().max() > 1e-4


def test_the_trainer_refuses_a_memory_that_it_cannot_anchor(tmp_path):
    rehearsal = Rehearsal(classifier("Llama"), None, 16)
    with pytest.raises(ValueError, match="nothing to anchor"):
        trainer(rehearsal, sentences(2), tmp_path).train()
    rehearsal = rehearsal_of(classifier("Llama"))
    parts = sentences(0)[:4], sentences(0)[4:]
    rehearsal.end_task([tokenizer("left").pad(part, return_tensors="pt") for part in parts])
    with pytest.raises(ValueError, match='padding_side="left"'):
        trainer(rehearsal, sentences(2), tmp_path, side="left")


@pytest.mark.parametrize("form", ["own module", "tuple", "ids", "T5", "images"])
def test_the_embeddings_are_pooled_hidden_states_and_never_logits(form):
    import transformers

    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = classifier().roberta

        def forward(self, input_ids, attention_mask):
            return self.inner(input_ids, attention_mask)

    x = dict(tokenizer().pad(sentences(0), return_tensors="pt"))
    y, ids = x.pop("labels"), x["input_ids"]
    t5 = transformers.T5Config(vocab_size=30, d_model=40, d_ff=8, num_layers=1, num_heads=1)
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[40], depths=[1])
    model, x = {
        "own module": lambda: (Own(), x),
        "tuple": lambda: (classifier(), tuple(x.values())),
        "ids": lambda: (classifier(), ids),
        "T5": lambda: (transformers.T5ForConditionalGeneration(t5), x | {"decoder_input_ids": ids}),
        "images": lambda: (
            transformers.ResNetForImageClassification(resnet),
            torch.rand(16, 3, 8, 8),
        ),
    }[form]()
    rehearsal = Rehearsal(model, None, 4)
    rehearsal.end_task([(x, y)])
    assert rehearsal.memory.contents().z_ref.shape == (4, 40)
