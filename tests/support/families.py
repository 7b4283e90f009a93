"""Tiny random encoders of many families, each with a way of its own to preprocess or to pool."""

import torch

from support import backbones

_BLOCKS = {"num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 32}
_VIT = {"hidden_size": 16, "image_size": 32, "patch_size": 8, **_BLOCKS}
_STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
_SQUARE, _EDGE = {"height": 32, "width": 32}, {"shortest_edge": 32}
_CROPPED = {"size": {"shortest_edge": 37}, "crop_size": _SQUARE}

# The model's class and configuration, its processor's class and settings, and where its own
# embedding is.
HUB_IMAGES = {
    "vit": ("ViTForImageClassification", _VIT, "ViT", {"size": _SQUARE}, "first"),
    "mae": ("ViTMAEModel", _VIT, "ViT", {"size": _SQUARE}, "first"),
    "ijepa": ("IJepaModel", _VIT, "ViT", {"size": _SQUARE}, "mean"),
    "dinov2": ("Dinov2Model", _VIT, "Bit", _CROPPED, "pooler"),
    "clip": ("CLIPVisionModel", _VIT, "CLIP", _CROPPED, "pooler"),
    "siglip": ("SiglipVisionModel", _VIT, "Siglip", {"size": _SQUARE}, "pooler"),
    # It stretches the image, and then crops it.
    "deit": (
        "DeiTModel",
        _VIT,
        "DeiT",
        {"size": {"height": 40, "width": 40}, "crop_size": _SQUARE},
        "pooler",
    ),
    "convnext": ("ConvNextModel", _STAGES, "ConvNext", {"size": _EDGE}, "pooler"),
    "regnet": ("RegNetModel", _STAGES | {"groups_width": 8}, "ConvNext", {"size": _EDGE}, "pooler"),
    "poolformer": ("PoolFormerModel", _STAGES, "PoolFormer", _CROPPED, "map"),
    # It enlarges by 256/224 before it crops.
    "levit": (
        "LevitModel",
        {"image_size": 64, "hidden_sizes": [16, 32, 48], "depths": [1, 1, 1], "key_dim": [8] * 3}
        | {"num_attention_heads": [2, 2, 2]},
        "Levit",
        {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}},
        "pooler",
    ),
    # It takes blue first.
    "mobilevit": (
        "MobileViTModel",
        {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "image_size": 64},
        "MobileViT",
        {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}},
        "pooler",
    ),
    # It normalises twice.
    "efficientnet": (
        "EfficientNetModel",
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
        "EfficientNet",
        {"size": _SQUARE, "rescale_offset": True},
        "pooler",
    ),
}


def with_lively_weights(model):
    """Some models start so near to constant that any preprocessing would pass."""
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
        elif not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(layer.weight, 1.5)
    return model


def save_hub_images(folder, family, **processing):
    import transformers

    name, config, processor, settings, _ = HUB_IMAGES[family]
    kind = getattr(transformers, name)
    with_lively_weights(kind(kind.config_class(**config))).save_pretrained(folder)
    processor = getattr(transformers, f"{processor}ImageProcessor")
    processor(**settings | processing).save_pretrained(folder)
    return str(folder)


def save_timm(folder, name, **data):
    import timm

    model = with_lively_weights(timm.create_model(name, in_chans=data.get("input_size", [3])[0]))
    model.pretrained_cfg.update(data)
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return str(folder)


def save_sentences(folder, family):
    import tokenizers
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    source = backbones.save_bert(folder / "bert")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    sizes = {"vocab_size": len(tokenizer)}
    others = {
        "gpt2": lambda: transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, **sizes),
        "roberta": lambda: transformers.RobertaConfig(hidden_size=32, **_BLOCKS, **sizes),
        "t5": lambda: transformers.T5Config(d_model=32, d_ff=32, num_layers=2, **sizes),
        "albert": lambda: transformers.AlbertConfig(hidden_size=32, **_BLOCKS, **sizes),
        "fnet": lambda: transformers.FNetConfig(hidden_size=32, **_BLOCKS, **sizes),
    }
    if family in others:
        transformers.AutoModel.from_config(others[family]()).save_pretrained(source)
    if family == "gpt2":
        tokenizer.pad_token = None
    if family == "left padding":
        tokenizer.padding_side = "left"
    if family == "chat template":
        tokenizer.chat_template = "{% for m in messages %}grey1 {{ m.content }} grey2{% endfor %}"
    tokenizer.save_pretrained(source)
    if family in (*others, "bare", "left padding", "chat template"):
        return source

    own = {"processing_kwargs": {"text": {"max_length": 5}}} if family == "own length" else {}
    mode = family if family in ("cls", "lasttoken") else "mean"
    pooling = modules.Pooling(32, mode, include_prompt=family != "prompt left out")
    parts = [modules.Transformer(source, **own), pooling]
    if family == "dense":
        parts += [modules.Dense(32, 8), modules.Normalize()]
    if family == "static":
        words = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        parts = [modules.StaticEmbedding(words, embedding_dim=16)]
    SentenceTransformer(
        modules=parts,
        prompts={"query": "grey0 grey1 "},
        default_prompt_name="query",
        truncate_dim=8 if family == "truncated" else None,
        device="cpu",
    ).save(str(folder / "model"), create_model_card=False)
    return str(folder / "model")
