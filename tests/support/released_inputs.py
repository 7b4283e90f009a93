"""Synthetic data, and tiny encoders with random weights, for the stored runs of `camels fit`."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from support.backbones import WORDS, save_bert
from support.fitted_runs import trips

CLASSES = np.array(["ash", "birch", "cedar", "elm", "fir"])
# Each part's classes and rows. "third" is too small for --adapt to move the encoder.
PARTS = {
    "first": ([0, 1, 2], 300),
    "second": ([2, 3], 160),
    "third": ([0, 4], 40),
    "large": ([1, 4], 120),
    "test": ([0, 1, 2, 3, 4], 20),
}
_CITIES = {"first": ["Oslo", "Rome", None], "second": ["Rome", "Graz", None]}


def _write_tables(part, y, random):
    frame = trips(len(y), _CITIES.get(part, ["Oslo", "Graz", "Lyon"]), random).round({"km": 2})
    frame["fare"] = frame["fare"].round(2) + 300 * (np.arange(len(y)) == 7)  # one outlier
    frame.to_csv(f"trips-{part}.csv", index=False)
    frame = frame.assign(fare=(frame["fare"] + 25 * y).round(2), label=CLASSES[y])
    frame.to_csv(f"table-{part}.csv", index_label="id")


def _write_texts(part, y, random):
    """One word of each text tells its class, and the others mean nothing."""
    texts = []
    for label in y:
        words = [WORDS[label], *random.choice(WORDS[len(CLASSES) :], random.integers(3, 8))]
        texts.append(" ".join(random.permutation(words)))
    pd.DataFrame({"text": texts, "label": CLASSES[y]}).to_csv(f"text-{part}.csv", index=False)


def _images(y, random):
    """Blocks of a few colours, which compress well. They are wider than high."""
    patterns = np.random.default_rng(0).integers(3, size=(len(CLASSES), 3, 4, 3))
    blocks = 50 * (patterns[y] + random.integers(3, size=(len(y), 3, 4, 1)))
    return blocks.repeat(7, axis=1).repeat(7, axis=2).astype(np.uint8)


def _write_folder(part, y, images):
    """A file for each image makes the tests slow, so a folder has at most 90."""
    for number, (label, image) in enumerate(zip(CLASSES[y[:90]], images, strict=False)):
        folder = Path(f"photos-{part}", label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")


def write_data():
    random = np.random.default_rng(1)
    centres = random.integers(-1, 2, size=(len(CLASSES), 128))
    for part, (classes, rows) in PARTS.items():
        y = np.resize(classes, rows)
        _write_tables(part, y, random)
        _write_texts(part, y, random)
        embeddings = centres[y] + random.integers(-3, 4, size=(rows, 128))
        np.savez(f"embeddings-{part}.npz", x=embeddings.astype(np.float32), y=y)
        columns = (embeddings[:, :4] + 3 * centres[y, :4]) * [1, 10, 0.5, 100]
        np.savez(f"columns-{part}.npz", x=columns, y=y)
        images = _images(y, random)
        np.savez(f"pixels-{part}.npz", x=images, y=y)
        _write_folder(part, y, images)


def _save_prompted():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(
        "./bert", device="cpu", prompts={"query": "grey5 grey4 "}, default_prompt_name="query"
    )
    model.set_pooling_include_prompt(False)
    model.save("prompted", create_model_card=False)


def _save_resnet():
    import timm

    size = {"input_size": (3, 16, 16), "crop_pct": 0.8}
    own = {"channels": (8, 8, 8, 24), "stem_width": 8, "zero_init_last": False}
    model = timm.create_model("test_resnet", num_classes=0, pretrained_cfg_overlay=size, **own)
    timm.models.save_for_hf(model, "resnet", model_args=own, safe_serialization=True)


def _save_dinov2():
    """The family of the default encoder, with its processor."""
    import transformers

    config = transformers.Dinov2Config(
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        mlp_ratio=1,
        image_size=16,
        patch_size=4,
        initializer_range=0.2,
    )
    transformers.Dinov2Model(config).save_pretrained("dinov2")
    processor = transformers.BitImageProcessor(
        size={"shortest_edge": 19}, crop_size={"height": 16, "width": 16}
    )
    processor.save_pretrained("dinov2")


def save_encoders():
    """Gives the names of the folders."""
    torch.manual_seed(0)
    save_bert("bert")
    _save_prompted()
    _save_resnet()
    _save_dinov2()
    return ["bert", "prompted", "resnet", "dinov2"]
