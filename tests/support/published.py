"""Small data sets in the forms in which they are published, and the reader of `camels fit`."""

import io
import json

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import parquet

from camels_train.config import fitting
from camels_train.data import InMemory, InputFormat, Prior, load_source
from camels_train.data.source import ForFit, ForLearning

THINGS = {"pets": ["dog", "cat", "rabbit", "hamster"], "food": ["soup", "bread", "pasta", "rice"]}
FRAMES = ["I really like my {}", "where can I buy a {} today", "tell me more about this {}"]
ROWS = [(frame.format(w), label) for label in THINGS for w in THINGS[label] for frame in FRAMES]
TEXTS, LABELS = map(list, zip(*ROWS, strict=True))


def settings_for(data, **flags):
    return fitting.resolve({"data": str(data) if hasattr(data, "parts") else "python:data"} | flags)


def read(data, prior=None, **flags):
    """The source and its format, as a first stage has them. No encoder is loaded."""
    settings, reading = settings_for(data, **flags)
    for_fit = ForFit(
        settings.text_column,
        settings.text_columns,
        settings.adapt,
        lambda: InputFormat.of_images(8, 8),
        may_be_a_number="target" not in flags,
    )
    prior = prior or Prior(for_fit=for_fit, for_learning=ForLearning())
    source = load_source(reading, prior, None if hasattr(data, "parts") else InMemory(data))
    return source, source.fit(torch.arange(source.train.count))[0]


def rows_of(part):
    return list(zip(part.texts, part.y.of_each_sample(), strict=True))


def class_label(names):
    return {"names": names, "_type": "ClassLabel"}


def save_parquet(path, columns, **features):
    """As `datasets` writes it, with a description of the columns in its metadata."""
    path.parent.mkdir(parents=True, exist_ok=True)
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pa.table(columns).replace_schema_metadata(about), path)
    return path


def picture(colour, number=0):
    noise = np.random.default_rng(number).integers(0, 256, (24, 24, 3), np.uint8)
    return Image.blend(Image.new("RGB", (24, 24), colour), Image.fromarray(noise), 0.2)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
