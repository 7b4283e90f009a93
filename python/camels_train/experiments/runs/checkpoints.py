"""The checkpoint's format."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from camels_train.data import InputFormat
from camels_train.experiments import migration
from camels_train.experiments.migration import CHECKPOINT_VERSION
from camels_train.experiments.stored import from_stored
from camels_train.store import files

Checkpoint = dict[str, Any]


def _entries(content: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    for key, value in content.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{key}/")


def write(path: Path, state: Checkpoint) -> None:
    """The file lists its own entries, so that `read` can name one that is lost."""
    content = {key: part for key, part in state.items() if key not in ("format_version", "entries")}
    entries = list(_entries(content))
    files.write_archive(path, {"format_version": CHECKPOINT_VERSION, **content, "entries": entries})


def read(path: Path) -> Checkpoint:
    state = files.read_archive(path, CHECKPOINT_VERSION)
    with files.reading(path):
        present = set(_entries(state))
        for entry in migration.expected_entries(state):
            if entry not in present:
                raise KeyError(entry)
        migration.upgrade_checkpoint(state)
        from_stored(state["config"])
        InputFormat(**state["inputs"])
    return state
