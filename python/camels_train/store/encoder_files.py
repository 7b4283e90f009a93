"""An encoder as its library saved it, made fit to be shared with the rest of a run."""

import contextlib
import json
import stat
from pathlib import Path
from typing import Any

from camels_train.config.settings import is_absolute
from camels_train.store import files


def follow_umask(folder: Path) -> None:
    """safetensors writes for the owner alone. The folder, made just now, shows the umask."""
    for file in filter(Path.is_file, folder.rglob("*")):
        mode = folder.stat().st_mode & 0o666
        if stat.S_IMODE(file.stat().st_mode) != mode:
            with contextlib.suppress(PermissionError):  # a file system that keeps no modes
                file.chmod(mode)


def _is_an_origin(key: str, value: Any) -> bool:
    return key.endswith(("path", "file", "_dir")) and isinstance(value, str) and is_absolute(value)


def _without_origins(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if not _is_an_origin(key, value)}


def remove_paths(folder: Path) -> None:
    """Settings such as ``name_or_path`` say where the encoder once was. Loading needs none."""
    for file in folder.rglob("*config*.json"):
        with files.reading(file):
            content = file.read_bytes()
            cleaned = json.loads(content, object_hook=_without_origins)
        if json.dumps(cleaned) != json.dumps(json.loads(content)):
            files.write_atomically(file, json.dumps(cleaned, indent=2).encode())
