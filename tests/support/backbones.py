"""Tiny encoders with random weights, saved as each library saves them, and data for them."""

import numpy as np
import torch
from PIL import Image

from support.fitted_runs import X, Y

WORDS = [f"{colour}{number}" for colour in ("red", "green", "blue", "grey") for number in range(6)]


def save_timm(folder, name="test_resnet"):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name, **({"zero_init_last": False} if "resnet" in name else {}))
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return str(folder)


def save_vit(folder):
    import transformers

    config = transformers.ViTConfig(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        image_size=32,
        patch_size=8,
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return str(folder)


def save_bert(folder, words=WORDS):
    import transformers

    vocabulary = {
        word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    }
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        num_hidden_layers=4,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=16,
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return str(folder)


def sentences(colours, count, longest=8, seed=0):
    random = np.random.default_rng(seed)
    labels = random.choice(colours, count).tolist()
    lengths = random.integers(3, longest, count)
    return [
        " ".join(f"{c}{n}" for n in random.integers(6, size=k))
        for c, k in zip(labels, lengths, strict=True)
    ], labels


def digit_images(classes, rows):
    chosen = np.isin(Y[rows], classes)
    return (15 * X[rows][chosen].reshape(-1, 8, 8)).astype(np.uint8), Y[rows][chosen]


def write_images(folder, classes, rows):
    for number, (image, label) in enumerate(zip(*digit_images(classes, rows), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((50, 40)).save(folder / str(label) / f"{number}.png")
    return folder
