"""Serves a file from `camels export` without camels or torch.

python serve_onnx.py model.onnx "a text" ...        or photo.jpg ...        or table.csv
"""

import json
import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime


def texts(inputs: Sequence[str], about: dict[str, Any]) -> dict[str, Any]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(json.dumps(about["tokenizer"]))
    rows = tokenizer.encode_batch(
        [about["prefix"] + unicodedata.normalize("NFC", text.strip()) for text in inputs]
    )
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
    }


def images(paths: Sequence[str], about: dict[str, Any]) -> dict[str, Any]:
    """For opaque images of 8 bits."""
    from PIL import Image, ImageOps

    channels, height, width = about["shape"]
    resample, found = Image.Resampling[about["resample"].upper()], []
    for path in paths:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB" if channels == 3 else "L")
        if about["crop"] is None:
            image = image.resize((width, height), resample)
        else:
            image = ImageOps.fit(image, (width, height), resample, bleed=(1 - about["crop"]) / 2)
        found.append(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))
    return {"images": np.stack(found)}


def table(paths: Sequence[str], about: dict[str, Any]) -> dict[str, Any]:
    import pandas as pd

    words = {each["name"]: str for each in about["columns"] if each["kind"] == "category"}
    frame, columns = pd.concat(pd.read_csv(path, dtype=words) for path in paths), []
    for each in about["columns"]:
        cells = frame[each["name"]]
        if each["kind"] == "category":
            cells = cells.map({value: place for place, value in enumerate(each["values"])})
        elif each["kind"] == "date":
            cells = (pd.to_datetime(cells, utc=True) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
        columns.append(cells.to_numpy(float))
    return {"columns": np.stack(columns, axis=1)}


def serve(model: str, inputs: Sequence[str]) -> tuple[list[str], Any]:
    """The class names, and for each input their probabilities, or else a value."""
    session = onnxruntime.InferenceSession(model)
    metadata = session.get_modelmeta().custom_metadata_map
    about = json.loads(metadata["preprocessing"])
    prepare = {"text": texts, "images": images, "table": table}[about["kind"]]
    return json.loads(metadata["classes"]), session.run(None, prepare(inputs, about))[0]


if __name__ == "__main__":
    classes, answers = serve(sys.argv[1], sys.argv[2:])
    for answer in answers:
        print(f"{classes[answer.argmax()]} ({answer.max():.1%})" if answer.ndim else answer)
