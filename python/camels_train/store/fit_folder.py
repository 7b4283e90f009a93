"""The folder of a run of `camels fit`.

fit.json says what the run is. All else is written first, under names that fit.json does not use
yet, so replacing that one file is the moment at which a stage, or a new run, comes to be.
"""

import contextlib
import itertools
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from camels_train.errors import UserError
from camels_train.store import files

Manifest = dict[str, Any]

_VERSION = 1
_SIGNATURE = b'"camels_fit"'
_ENTRIES = ("id", "files", "settings", "modality", "stages")


class FitFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "fit.json"

    def holds_a_run(self) -> bool:
        if not self.manifest_file.is_file():
            return False
        with files.reading(self.manifest_file):
            return _SIGNATURE in self.manifest_file.read_bytes()[:200]

    def refuse_training(self) -> None:
        if self.holds_a_run():
            raise UserError(f"{self.path} holds a run of `camels fit`. Choose another --out.")

    def read(self) -> Manifest:
        with files.reading(self.manifest_file):
            manifest: Manifest = json.loads(self.manifest_file.read_bytes())
            files.check_version(manifest, _VERSION, self.manifest_file)
            for entry in (entry for entry in _ENTRIES if not manifest.get(entry)):
                raise KeyError(entry)
            if not re.fullmatch(r"model-\d+", manifest["files"]):
                raise ValueError(manifest["files"])
            return manifest

    def backbone_folder(self, manifest: Manifest) -> Path:
        return self.path / str(manifest["files"]) / "backbone"

    def _file(self, manifest: Manifest, kind: str, stage: int) -> Path:
        return self.path / str(manifest["files"]) / f"{kind}-{stage}.pt"

    def read_part(self, manifest: Manifest, kind: str, stage: int) -> dict[str, Any]:
        """A ``"stage"`` is what predicts. ``"sums"`` is what the newest one needs to learn on."""
        path = self._file(manifest, kind, stage)
        content = files.read_archive(path, _VERSION)
        if content.get("id") != manifest["stages"][stage - 1]["id"]:
            raise UserError(f"{path} does not belong to {self.manifest_file}.")
        return content

    @contextlib.contextmanager
    def new_files(self) -> Iterator[str]:
        """Gives the name of a folder for a new run's files, which is removed if that fails."""
        names = (f"model-{number}" for number in itertools.count(1))
        made = self.path / next(name for name in names if not (self.path / name).exists())
        try:
            made.mkdir()
        except OSError as error:
            raise files.write_failed(made, error) from error
        try:
            yield made.name
        except BaseException:
            if not self.holds_a_run() or f'"{made.name}"' not in self.manifest_file.read_text():
                shutil.rmtree(made, ignore_errors=True)
            raise

    def commit(self, manifest: Manifest, parts: dict[str, dict[str, Any]]) -> None:
        """Stores the manifest's last stage, and only then removes what that outdates."""
        stage, replaced = len(manifest["stages"]), None
        with contextlib.suppress(UserError):
            replaced = self.read()["files"]
        header = {"format_version": _VERSION, "id": manifest["stages"][-1]["id"]}
        for kind, content in parts.items():
            files.write_archive(self._file(manifest, kind, stage), header | content)
        whole = {"format": "camels_fit", "format_version": _VERSION} | manifest
        text = json.dumps(whole, indent=2, allow_nan=False)
        files.write_atomically(self.manifest_file, text.encode() + b"\n")
        for earlier in range(1, stage):
            self._file(manifest, "sums", earlier).unlink(missing_ok=True)
        if replaced not in (None, manifest["files"]):
            shutil.rmtree(self.path / replaced, ignore_errors=True)
