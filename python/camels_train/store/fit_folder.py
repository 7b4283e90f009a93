"""The folder of a run of `camels fit`.

Its manifest is fit.json. The encoder and the stages are in a folder model-N, which that names.
"""

import contextlib
import itertools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from camels_train.errors import UserError
from camels_train.store import files
from camels_train.store import manifest as manifests
from camels_train.store.manifest import Manifest

_VERSION = 2
_SIGNATURE = b'"camels_fit"'
_ENTRIES = ("files", "settings", "modality", "stages")
_PLACES_OF_TRAINING = ("", "seed-*/", "stage-*/", "camels-overwrite.*/", "camels-overwrite.*/*/")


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

    def refuse_if_occupied(self, overwrite: bool) -> None:
        """Before a new run is written."""
        patterns = itertools.product(_PLACES_OF_TRAINING, ["results.json", "checkpoint.pt"])
        if any(any(self.path.glob(place + name)) for place, name in patterns):
            raise UserError(f"{self.path} holds a run of `camels train`. Choose another folder.")
        if self.holds_a_run():
            if not overwrite:
                raise UserError(
                    f"{self.path} already holds a run. Add to it with `camels learn`, replace it "
                    "with --overwrite, or choose another folder."
                )
        elif self.manifest_file.exists():
            raise UserError(
                f"{self.manifest_file} was not written by camels, and a run there would replace "
                "it. Move it away, or choose another folder."
            )

    def read(self) -> Manifest:
        manifest = manifests.read(self.manifest_file, _VERSION, _ENTRIES)
        with files.reading(self.manifest_file):
            if not manifest["stages"] or not re.fullmatch(r"model-\d+", manifest["files"]):
                raise ValueError("it names no stage, or no folder of ours")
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
        manifests.commit(
            self.manifest_file, {"format": "camels_fit"} | manifest | {"format_version": _VERSION}
        )
        for earlier in range(1, stage):
            self._file(manifest, "sums", earlier).unlink(missing_ok=True)
        if replaced not in (None, manifest["files"]):
            shutil.rmtree(self.path / replaced, ignore_errors=True)
