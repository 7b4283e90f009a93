"""The one way in which a run changes: by the swap of its manifest.

A manifest is the JSON file that says what a run is. Everything that it stands for is written
first, and everything that it outdates is removed afterwards. So a crash at any moment leaves
either the run before or the run after.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from camels_train.store import files

Manifest = dict[str, Any]


def commit(
    path: Path, manifest: Manifest, outdated: Iterable[Path] = (), partial: Path | None = None
) -> None:
    """``outdated`` and ``partial`` are as for `files.replacing`."""
    text = json.dumps(manifest, indent=2, allow_nan=False)
    with files.replacing(path, outdated, partial) as file:
        file.write(text.encode() + b"\n")


def read(path: Path, newest_version: int, entries: Iterable[str] = ()) -> Manifest:
    """Refuses a manifest of a later release, and one that lacks any of ``entries``."""
    with files.reading(path):
        manifest: Manifest = json.loads(path.read_bytes())
        files.check_version(manifest, newest_version, path)
        for entry in entries:
            if entry not in manifest:
                raise KeyError(entry)
    return manifest
