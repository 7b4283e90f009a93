"""NumPy's .npz and .npy files. Nothing in them is unpickled."""

import zipfile
from pathlib import Path

import numpy as np
import torch

from camels_train.data import labels, limits
from camels_train.data.inputs import Array, InputFormat, check_numbers
from camels_train.data.samples import Samples
from camels_train.data.source import Part, Query, Source
from camels_train.errors import UserError


def _task_keys(split: str) -> list[str]:
    return [f"{stem}_{split}" for stem in ("task", "tasks", "t")]


_KEYS = {f"{stem}_{split}" for stem in "xy" for split in ("train", "test")}
_KEYS |= {*_task_keys("train"), *_task_keys("test")}


def _load(path: Path, keys: set[str]) -> tuple[dict[str, Array], list[str]]:
    """The arrays that ``keys`` name, or a file's only one as x; and the names of the others."""
    name = "the file"
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
        else:
            size = path.stat().st_size
        limits.check(path, size, limits.ARRAY_BYTES, "bytes of arrays")
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"x": loaded}, []
            arrays, others = {}, []
            for name in loaded.files:
                key = "x" if len(loaded.files) == 1 and "x" in keys else name.lower()
                if key in arrays:
                    raise UserError(f"{path} has two arrays named {key}, in different cases.")
                if key in keys:
                    arrays[key] = np.asarray(loaded[name])
                else:
                    others.append(name)
            return arrays, others
    except (UserError, PermissionError):
        raise
    except Exception as error:  # zipfile, zlib and NumPy each have their own types for damage
        if "Object arrays" in str(error):
            raise UserError(
                f"{path}: {name} holds Python objects, which are never unpickled. Save it as "
                "numbers, or as text with .astype(str)."
            ) from error
        raise UserError(f"{path}: {name} is damaged, or was not saved by NumPy.") from error


def read(path: Path, inputs: InputFormat | None) -> Source:
    arrays, others = _load(path, _KEYS)
    splits = ["train", "test"] if any(key.endswith("_test") for key in arrays) else ["train"]
    has_tasks = any(key.startswith("t") for key in arrays)

    def find(*keys: str) -> tuple[Array, str]:
        present = [key for key in keys if key in arrays]
        if len(present) != 1:
            held = ", ".join([*arrays, *others]) or "nothing"
            raise UserError(f"{path} needs one array named {keys[0]}. It holds: {held}.")
        return arrays[present[0]], f"{path}: {present[0]}"

    if inputs is None:
        check_numbers(*find("x_train"))
        inputs = InputFormat.fit(arrays["x_train"])
    parts = []
    for split in splits:
        x = inputs.convert(*find(f"x_{split}"))
        tasks = labels.from_array(*find(*_task_keys(split)), len(x)) if has_tasks else None
        parts.append(Part(x, labels.from_array(*find(f"y_{split}"), len(x)), tasks))
    notes = [f"{path}: not used: {', '.join(others)}."] if others else []
    return Source(str(path), inputs, parts[0], parts[1] if parts[1:] else None, notes)


def read_query(path: Path, inputs: InputFormat) -> Query:
    arrays, others = _load(path, {"x", "y", *_KEYS})
    key = next((key for key in ("x", "x_test", "x_train") if key in arrays), None)
    if key is None:
        held = ", ".join([*arrays, *others]) or "nothing"
        raise UserError(f"{path} needs an array named x, x_test or x_train. It holds: {held}.")
    x, truth = inputs.convert(arrays[key], f"{path}: {key}"), f"y{key[1:]}"
    names = (
        labels.from_array(arrays[truth], f"{path}: {truth}", len(x)).names
        if truth in arrays
        else None
    )
    rows = torch.arange(len(x))
    return Query(Samples(x, rows), [f"{key}[{row}]" for row in range(len(x))], names)
