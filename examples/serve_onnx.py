"""Serves a file from `camels export` without camels or torch.

python serve_onnx.py model.onnx "a text" ...        or photo.jpg ...        or table.csv

With --reject 0.05, the least known inputs get no answer, and so do about 5% of familiar ones.
"""

import argparse
import json
import math
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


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


def as_timm_does(image: Image.Image, about: dict[str, Any]) -> Any:
    """timm's transform, in Pillow. A server that has timm can give it the settings instead."""
    settings, (_, height, width) = about["settings"], about["shape"]
    size = [math.floor(side / settings["crop_pct"]) for side in (width, height)]
    ratios = image.width / size[0], image.height / size[1]
    fill = [0] * len(settings["mean"])
    if settings["crop_mode"] == "border":
        size = [round(side / max(ratios)) for side in image.size]
        fill = [round(255 * mean) for mean in settings["mean"]]
    elif settings["crop_mode"] != "squash" and width == height:
        size = [size[0] * side // min(image.size) for side in image.size]
    elif settings["crop_mode"] != "squash":
        size = [round(side / min(ratios)) for side in image.size]
    resized = image.resize((size[0], size[1]), Image.Resampling[settings["interpolation"].upper()])
    left, top = (
        (wanted - has) // 2 if has < wanted else -round((has - wanted) / 2)
        for has, wanted in zip(size, (width, height), strict=True)
    )
    framed = Image.new(image.mode, (width, height), tuple(fill))
    framed.paste(resized, (left, top))
    return np.atleast_3d(np.asarray(framed)).transpose(2, 0, 1)


def as_transformers_does(image: Image.Image, about: dict[str, Any]) -> Any:
    import transformers

    settings = about["settings"]
    kind = getattr(transformers, settings["image_processor_type"] + "Pil")  # it needs no torch
    values = kind.from_dict(settings)(image, return_tensors="np")["pixel_values"][0]
    mean, std = (np.reshape(about[name], (-1, 1, 1)) for name in ("mean", "std"))
    return np.rint(255 * (values * std + mean)).clip(0, 255).astype(np.uint8)


def plainly(image: Image.Image, about: dict[str, Any]) -> Any:
    size, resample = about["shape"][:0:-1], Image.Resampling[about["resample"].upper()]
    if about["crop"] is None:
        image = image.resize(size, resample)
    else:
        image = ImageOps.fit(image, size, resample, bleed=(1 - about["crop"]) / 2)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def upright(path: str, low_bytes: bool = False) -> Image.Image:
    """Of 16-bit colour Pillow keeps the high bytes. Told the other order, it gives the low ones."""
    # Given a name and not a file, Pillow scrambles some TIFFs that have a quarter turn.
    with Path(path).open("rb") as content, Image.open(content) as file:
        is_deep_colour = False
        for place, tile in enumerate(file.tile):
            first, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
            mode = str(first)
            is_deep_colour = mode[:-1] in ("RGB;16", "RGBA;16", "RGBX;16")
            if is_deep_colour and low_bytes:
                is_big = mode[-1] == "B" or (mode[-1] == "N" and sys.byteorder == "big")
                swapped = mode[:-1] + ("L" if is_big else "B")
                file.tile[place] = tile._replace(args=(swapped, *rest) if rest else swapped)
            elif tile.codec_name == "libtiff" and mode in ("I;16BS", "I;32BS", "F;32BF"):
                # libtiff has put the bytes in this machine's order already.
                file.tile[place] = tile._replace(args=(mode.replace("B", "N"), *rest))
        # Pillow hands over a TIFF's unsigned 32 bits as signed ones.
        is_unsigned = file.format == "TIFF" and file.getexif().get(339, 1) == 1
        image = ImageOps.exif_transpose(file)
    image.info |= {"is_deep_colour": is_deep_colour, "is_unsigned": is_unsigned}
    return image


def decode(path: str, levels: Sequence[float] | None) -> Image.Image:
    """Upright, in 8 bits, and with white behind any transparency."""
    image = stored = upright(path)
    if stored.info["is_deep_colour"] or stored.mode.startswith(("I", "F")):
        if levels is None:
            raise ValueError(f"{path} has over 8 bits, and the model has learned no such image.")
        values = np.asarray(stored)
        if stored.info["is_deep_colour"]:
            values = (256.0 * values + np.asarray(upright(path, low_bytes=True)))[..., :3]
        elif stored.mode == "I" and stored.info["is_unsigned"]:
            values = values.view(np.uint32)
        scaled = (values - np.float64(levels[0])) * (256 / (levels[1] - levels[0]))
        image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
        if stored.mode == "RGBA":
            image.putalpha(stored.getchannel("A"))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def images(paths: Sequence[str], about: dict[str, Any]) -> dict[str, Any]:
    by_library = {"timm": as_timm_does, "transformers": as_transformers_does}
    frame, found = by_library.get(about.get("library", ""), plainly), []
    for path in paths:
        image = decode(path, about["levels"]).convert("RGB" if about["shape"][0] == 3 else "L")
        found.append(frame(image, about))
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


def joined(paths: Sequence[str], about: dict[str, Any]) -> dict[str, Any]:
    """A table with texts, or paths of images, beside any other columns."""
    import pandas as pd

    found = table(paths, about) if about["columns"] else {}
    frames = {Path(path): pd.read_csv(path, dtype=str, keep_default_na=False) for path in paths}
    for number, part in enumerate(about["parts"]):
        cells = [(path, cell) for path, frame in frames.items() for cell in frame[part["name"]]]
        if part["kind"] == "text":
            own = texts([cell for _, cell in cells], part)
        else:
            white = np.full((1, *part["shape"]), 255, np.uint8)  # stands for a missing image
            each = [images([str(p.parent / c)], part)["images"] if c else white for p, c in cells]
            own = {"images": np.concatenate(each)}
        found |= {f"{name}_{number}": values for name, values in own.items()}
    return found


def metadata_of(session: Any) -> dict[str, Any]:
    stored = session.get_modelmeta().custom_metadata_map
    return {name: json.loads(value) for name, value in stored.items()}


def serve(model: str, inputs: Sequence[str], reject: float | None = None) -> tuple[list[str], Any]:
    """The class names, and for each input their probabilities, or else a value. NaN if rejected."""
    session = onnxruntime.InferenceSession(model)
    metadata = metadata_of(session)
    classes, about = metadata["classes"], metadata["preprocessing"]
    prepare = {"text": texts, "images": images, "table": table, "joined": joined}[about["kind"]]
    if reject is None:
        return classes, session.run(None, prepare(inputs, about))[0]

    thresholds = metadata.get("known_thresholds", {})
    if str(reject) not in thresholds:
        rates = ", ".join(thresholds) or "none"
        raise ValueError(f"{model} has no threshold for {reject}. Its rates are: {rates}.")
    answers, _, known = session.run(None, prepare(inputs, about))
    answers[known < thresholds[str(reject)]] = np.nan
    return classes, answers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--reject", type=float, metavar="RATE")
    arguments = parser.parse_args()
    classes, answers = serve(**vars(arguments))
    threshold = metadata_of(onnxruntime.InferenceSession(arguments.model)).get("tag_threshold")
    classes = [name if name.isprintable() else repr(name) for name in classes]
    for answer in answers:
        if np.isnan(answer).any():
            print("(rejected)")
        elif threshold is not None:
            print(
                ", ".join(
                    f"{classes[n]} ({answer[n]:.1%})" for n in np.where(answer >= threshold)[0]
                )
            )
        else:
            print(f"{classes[answer.argmax()]} ({answer.max():.1%})" if answer.ndim else answer)
