"""The checkpoint's format, and the migration of earlier versions of it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from camels_train.data import InputFormat
from camels_train.experiments.engine.trainer import History
from camels_train.experiments.stored import from_stored
from camels_train.store import files

Checkpoint = dict[str, Any]

_VERSION = 3
_PARTS = ("output_names", "fingerprint", "model", "optimizer", "scaler", "method", "detector")
_INPUTS = ("shape", "scale", "as_bytes", "columns", "centre", "spread")


def _entries(content: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    for key, value in content.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{key}/")


def write(path: Path, state: Checkpoint) -> None:
    content = {key: part for key, part in state.items() if key not in ("format_version", "entries")}
    files.write_archive(
        path, {"format_version": _VERSION, **content, "entries": list(_entries(content))}
    )


def read(path: Path) -> Checkpoint:
    state = files.read_archive(path, _VERSION)
    with files.reading(path):
        if state["format_version"] == 1:
            state = _from_version_1(state)
        if state["format_version"] <= 2:  # the rest of what version 3 added has defaults
            state["exact_splits"] = True
        present = set(_entries(state))
        for entry in (entry for entry in state["entries"] if entry not in present):
            raise KeyError(entry)
        from_stored(state["config"])
        InputFormat(**state["inputs"])
    return state


def _from_version_1(state: Checkpoint) -> Checkpoint:
    """It had no list of its entries and no parent, and held margins times their strength."""
    names = (field.name for field in dataclasses.fields(History) if field.name != "error_matrix")
    history = [f"history/{name}" for name in names]
    entries = [*_PARTS, "random", *(f"inputs/{name}" for name in _INPUTS), *history]
    method = dict(state["method"])
    if "memory" in method:
        margins, sizes = method.pop("margins"), method.pop("class_sizes")
        strength = state["config"]["old_class_margin"]
        method["margin"] = {
            "format_version": 1,
            "class_sizes": dict(enumerate(sizes.long().tolist())),
            "margins": (margins / strength).tolist() if strength else [],
        }
    return {"device_random": {}, **state, "method": method, "entries": entries}
