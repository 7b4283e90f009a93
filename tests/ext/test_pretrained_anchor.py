"""`Rehearsal(model, None, capacity)` on each kind of pretrained model."""

import copy

import pytest
import torch
from torch.nn import functional as F

from camels_ext.rehearsal import Rehearsal
from support.hugging_face import (
    PAD,
    batch,
    disturb,
    language_model,
    sentence_model,
    texts,
    tokenizer,
)

pytestmark = pytest.mark.integrations


def anchor_of(now, then):
    """By hand, from every token or row."""
    spread = then.std(dim=0, correction=0)
    scale = spread.clamp(min=0.1 * spread.median())
    z, z_ref = (F.normalize((each - then.mean(dim=0)) / scale) for each in (now, then))
    return (z - z_ref).square().sum(dim=1).mean().item()


@torch.no_grad()
def tokens_of(model, some):
    """Each text passes by itself, so nothing is padded."""
    rows = (torch.tensor([ids]) for ids in tokenizer()(some).input_ids)
    outputs = (model.eval()(input_ids=ids, output_hidden_states=True) for ids in rows)
    return torch.cat([output.hidden_states[-1][0] for output in outputs])


def packed(some):
    from transformers import DataCollatorWithFlattening

    rows = [{"input_ids": ids} for ids in tokenizer()(some).input_ids]
    return DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)


FORMS = {
    "packed": packed,
    "padded on the right": batch,
    "padded on the left": lambda some: batch(some, "left"),
    "ids alone": lambda some: batch(some, "left")["input_ids"],
    "lists": lambda some: tokenizer()(some),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["GPT2", "Llama with LoRA", "Bert", "Roberta"])
def test_a_language_model_is_held_token_by_token_without_logits(kind, form):
    from peft import LoraConfig, get_peft_model

    model, some = language_model(kind.split()[0]), texts(3, 9, 1, 5, 4)
    if "LoRA" in kind:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=200))
    before, rehearsal = tokens_of(model, some), Rehearsal(model.train(), None, 8)
    with model.get_output_embeddings().register_forward_hook(lambda *_: pytest.fail("logits")):
        rehearsal.end_task([FORMS[form](part) for part in (some[:2], some[2:])])
        assert model.train().training
        assert rehearsal.loss() < 1e-6
        disturb(model)
        rehearsal.loss().backward()
        drift = rehearsal.drift()
    expected = anchor_of(tokens_of(model, some), before)
    assert expected > 0.01
    assert rehearsal.terms["anchor"].item() == pytest.approx(expected, rel=2e-3)
    assert drift.embeddings == pytest.approx(expected / 2, rel=0.1)


def test_a_learned_prompt_is_held_too():
    from peft import PromptTuningConfig, get_peft_model

    model = language_model("Llama")
    rehearsal = Rehearsal(model, None, 8)
    rehearsal.end_task([batch(texts(3, 9))])
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    rehearsal.encoder = get_peft_model(model, prompt)
    rehearsal.loss().backward()
    (learned,) = (weight for weight in rehearsal.encoder.parameters() if weight.requires_grad)
    assert 1e-4 < rehearsal.terms["anchor"] < 1
    assert learned.grad.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_still_saves_memory_and_changes_no_gradient(reentrant):
    def gradients(model):
        rehearsal, passes = Rehearsal(model.train(), None, 8, seed=0), []
        rehearsal.end_task([batch(texts(3, 9))])
        disturb(model)
        model.transformer.h[0].ln_2.register_forward_hook(lambda *_: passes.append(1))
        rehearsal.loss().backward()
        assert all(part.training for part in model.modules())
        return [weight.grad for weight in model.parameters()], len(passes)

    model = language_model(dropout=0.5)
    expected, _ = gradients(copy.deepcopy(model))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found, passes = gradients(model)
    torch.testing.assert_close(found, expected)
    assert passes == 2


def test_texts_for_a_model_with_no_tokenizer_are_refused():
    with pytest.raises(TypeError, match=r"takes no strings.*tokenizer\("):
        Rehearsal(language_model(), None, 8).end_task(texts(3, 4))


def dataset(**columns):
    from datasets import Dataset

    return Dataset.from_dict(columns)


@pytest.mark.parametrize(
    "form",
    [
        "texts",
        "a list of texts",
        "features",
        "used features",
        "both",
        pytest.param("a Dataset", marks=pytest.mark.datasets),
    ],
)
def test_a_sentence_transformer_takes_texts_or_its_features(tmp_path, form):
    model, some = sentence_model(tmp_path), texts(3, 9, 1, 5, 4)

    def embed():
        tokens = torch.cat(model.encode(some, output_value="token_embeddings"))
        return tokens, model.encode(some, convert_to_tensor=True)

    before, rehearsal = embed(), Rehearsal(model.train(), None, 8)
    parts = [some[:2], some[2:]]
    forms = {
        "texts": parts,
        "a list of texts": some,
        "both": [parts[0], model.preprocess(parts[1])],
        "features": map(model.preprocess, parts),
        "used features": (model(model.preprocess(part)) for part in parts),
    }
    rehearsal.end_task(dataset(text=some) if form == "a Dataset" else forms[form])
    assert rehearsal.loss() < 1e-6
    disturb(model)
    rehearsal.loss().backward()
    after = embed()
    tokens, sentences = map(anchor_of, after, before)
    assert rehearsal.terms["anchor"].item() == pytest.approx(tokens + sentences, rel=2e-3)
    moved = 1 - F.cosine_similarity(after[1], before[1]).mean().item()
    assert rehearsal.drift().embeddings == pytest.approx(moved, rel=2e-3)


def test_each_stored_text_keeps_its_own_prompt(tmp_path):
    model, some = sentence_model(tmp_path), texts(3, 9)
    model.set_pooling_include_prompt(False)
    rehearsal, prompts = Rehearsal(model, None, 8), ["<5> <6> ", None, "<7> "]
    rehearsal.end_task([model.preprocess(some, prompt=prompt) for prompt in prompts])
    expected = torch.cat([model.encode(some, prompt=p, convert_to_tensor=True) for p in prompts])
    distances = torch.cdist(expected, rehearsal.memory.contents().z_ref)
    assert distances.amin(dim=1).max() < 1e-4
    assert rehearsal.loss() < 1e-6


@pytest.mark.parametrize("library", ["transformers", "timm", "torchvision"])
def test_a_vision_transformer_is_held_by_its_patches_and_its_class_token(library):
    import timm
    import torchvision
    import transformers

    torch.manual_seed(0)
    if library == "transformers":
        sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Dinov2Config(**sizes, image_size=8, patch_size=4)
        model = transformers.Dinov2ForImageClassification(config)
        last = model.dinov2.layernorm
    elif library == "timm":
        model = timm.models.VisionTransformer(8, 4, embed_dim=24, depth=1, num_heads=2)
        last = model.norm
    else:
        model = torchvision.models.VisionTransformer(8, 4, 1, 2, 24, 8)
        last = model.encoder.ln

    def tokens():
        found = []
        with torch.no_grad(), last.register_forward_hook(lambda *hook: found.append(hook[2])):
            model.eval()(images)
        return found[0].flatten(0, 1), found[0][:, 0]

    images = torch.randn(6, 3, 8, 8)
    before, rehearsal = tokens(), Rehearsal(model.train(), None, 8)
    rehearsal.end_task([(images, torch.arange(6) % 2)])
    assert rehearsal.loss() < 1e-6
    disturb(model, 0.005)
    rehearsal.loss().backward()
    patches, summary = map(anchor_of, tokens(), before)
    assert rehearsal.terms["anchor"].item() == pytest.approx(patches + summary, rel=2e-3)


@pytest.mark.datasets
@pytest.mark.parametrize("padding", [False, True])
def test_a_tokenized_dataset_is_stored_text_by_text(padding):
    some, rehearsal = texts(3, 9, 5), Rehearsal(language_model(), None, 8)
    rehearsal.end_task(dataset(text=some, **tokenizer()(some, padding=padding)))
    rehearsal.end_task([batch(texts(2))])
    lengths = rehearsal.memory.contents().x["attention_mask"].sum(dim=1)
    assert sorted(lengths.tolist()) == [2, 3, 5, 9]


def test_the_padding_token_can_be_named():
    model = language_model()
    model.config.pad_token_id = None
    rehearsal = Rehearsal(model, None, 8, padding=PAD)
    rehearsal.end_task([batch(texts(3, 9))["input_ids"]])
    assert sorted(rehearsal.memory.contents().x["attention_mask"].sum(dim=1).tolist()) == [3, 9]


def unusual_model(kind):
    """A model and a batch for it."""
    import transformers
    from peft import LoraConfig, get_peft_model

    class Own(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, attention_mask):
            return self.transformer(input_ids, attention_mask=attention_mask)[0][:, 0]

    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 8, "patch_size": 4, "intermediate_size": 8}
    x, images = (
        dict(tokenizer()(texts(3, 9), padding=True, return_tensors="pt")),
        torch.randn(4, 3, 8, 8),
    )
    if kind in ("CLIP", "Siglip"):
        config = getattr(transformers, f"{kind}Config")(vision_config=vision)
        return getattr(transformers, f"{kind}ForImageClassification")(config), images
    if kind == "ViT":
        return transformers.ViTForImageClassification(transformers.ViTConfig(**vision)), images
    if kind == "Bart":
        config = transformers.BartConfig(
            vocab_size=30, d_model=32, decoder_layers=1, decoder_ffn_dim=8
        )
        return transformers.BartForCausalLM(config), x
    if kind == "T5":
        config = transformers.T5Config(vocab_size=30, d_model=40, d_ff=8, num_layers=1, num_heads=1)
        return transformers.T5ForConditionalGeneration(config), x
    if kind == "mixed adapters":
        return get_peft_model(language_model("Llama"), LoraConfig(r=2), mixed=True), x
    return (Own(language_model().config) if kind == "own forward" else language_model(kind)), x


@pytest.mark.parametrize("kind", ["CLIP", "Siglip", "Bart", "T5", "mixed adapters", "own forward"])
def test_models_that_are_put_together_otherwise_are_held(kind):
    model, x = unusual_model(kind)
    rehearsal = Rehearsal(model, None, 8)
    rehearsal.end_task([x])
    assert rehearsal.loss() < 1e-6
    disturb(model, 0.1)
    assert rehearsal.loss() > 1e-3


@pytest.mark.parametrize("kind", ["ViT", "Llama", "T5"])
def test_sharding_after_storing_changes_no_gradient(tmp_path, kind):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    def gradients(model, shard):
        rehearsal = Rehearsal(model, None, 8, seed=0)
        rehearsal.end_task([x])
        disturb(model)
        if shard:
            fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
        rehearsal.loss().backward()
        found = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
        return {name: each.full_tensor() if shard else each for name, each in found.items()}

    model, x = unusual_model(kind)
    disturb(model, 0.3)  # so that the last norm does something
    expected = gradients(copy.deepcopy(model), shard=False)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        found = gradients(model, shard=True)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close({name: found[name] for name in expected}, expected)


def test_a_model_that_picks_its_patches_at_random_is_refused():
    from transformers import ViTMAEConfig, ViTMAEModel

    config = ViTMAEConfig(hidden_size=24, num_hidden_layers=1, num_attention_heads=2)
    with pytest.raises(TypeError, match="picks patches at random"):
        Rehearsal(ViTMAEModel(config), None, 8)
