"""The folder of a run of `camels fit`.

Its manifest is fit.json. The encoder and the stages are in a folder model-N, which that names.
An empty file model-N.camels-partial marks such a folder while it is being filled or removed. That
tells what a crash has left from a user's own folder of such a name.
"""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from camels_train.config.settings import is_absolute, shown
from camels_train.errors import UserError
from camels_train.store import encoder_files, files, outputs
from camels_train.store import manifest as manifests
from camels_train.store.manifest import Manifest

ELIDED = ".../"  # stands for the folders above an encoder that was given by its absolute path
_VERSION = 2
_SIGNATURE = b'"camels_fit"'
_ENTRIES = ("files", "settings", "modality", "stages")
_MODEL = re.compile(r"model-\d+")
_PART = re.compile(r"(stage|sums)-\d+\.pt|features-[0-9a-f]{16}\.pt")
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

    def require_a_run(self, command: str) -> None:
        if not self.holds_a_run():
            raise UserError(
                f"{self.path} holds no run of `camels fit`, which `camels {command}` needs."
            )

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
            if not manifest["stages"] or not _MODEL.fullmatch(manifest["files"]):
                raise ValueError("it names no stage, or no folder of ours")
            return _without_paths(manifest)

    def backbone_folder(self, manifest: Manifest) -> Path:
        return self.path / str(manifest["files"]) / "backbone"

    def _file(self, manifest: Manifest, kind: str, stage: int) -> tuple[Path, str]:
        """With the id that its content must have. Stages may share their ``"features"``."""
        record = manifest["stages"][stage - 1]
        name, id_ = (record[kind], record[kind]) if kind == "features" else (stage, record["id"])
        return self.path / str(manifest["files"]) / f"{kind}-{name}.pt", id_

    def read_part(self, manifest: Manifest, kind: str, stage: int) -> dict[str, Any]:
        """A ``"stage"`` predicts with its ``"features"``. It needs its ``"sums"`` to learn on."""
        path, id_ = self._file(manifest, kind, stage)
        content = files.read_archive(path, _VERSION)
        if content.get("id") != id_:
            raise UserError(f"{path} does not belong to {self.manifest_file}.")
        return content

    def _mark(self, name: str) -> Path:
        return self.path / (name + files.PARTIAL)

    @contextlib.contextmanager
    def new_files(self) -> Iterator[str]:
        """Gives the name of a folder for a new run's files, which is removed if that fails."""
        names = (f"model-{number}" for number in itertools.count(1))
        made = self.path / next(name for name in names if not os.path.lexists(self.path / name))
        try:
            self._mark(made.name).touch()
            made.mkdir()
        except OSError as error:
            self.remove_leftovers()
            raise files.write_failed(made, error) from error
        try:
            yield made.name
        except BaseException:
            if not self.holds_a_run() or f'"{made.name}"' not in self.manifest_file.read_text():
                _remove_model(made)
            self.remove_leftovers()
            raise

    def commit(
        self,
        manifest: Manifest,
        parts: dict[str, dict[str, Any]],
        is_new: bool,
        removes_stages: bool,
    ) -> None:
        """Stores the manifest's last stage, and removes what that outdates."""
        stage, name = len(manifest["stages"]), manifest["files"]
        for kind, content in parts.items():
            path, id_ = self._file(manifest, kind, stage)
            if kind != "features" or not path.exists():
                files.write_archive(path, {"format_version": _VERSION, "id": id_} | content)
        encoder_files.remove_paths(self.backbone_folder(manifest))
        outputs.shorten_path_in_evaluation(self.path)
        with contextlib.suppress(UserError, OSError):  # if there is no run, or a damaged one
            if (before := self.read()["files"]) != name:
                self._mark(before).touch()
        folders = [self.path] if self.holds_a_run() else []
        with outputs.outdated(
            folders, is_replaced=is_new, removes_stages=removes_stages
        ) as outdated:
            self.amend(manifest, outdated)

    def amend(self, manifest: Manifest, outdated: Iterable[Path] = ()) -> None:
        """Swaps the manifest, and removes the files that it no longer stands for."""
        manifest = {"format": "camels_fit"} | manifest | {"format_version": _VERSION}
        # The manifest is written into the folder's mark, which the swap thus takes away.
        mark = self._mark(manifest["files"])
        manifests.commit(self.manifest_file, _without_paths(manifest), outdated, partial=mark)
        self.remove_leftovers()
        self._remove_unused_parts(manifest)  # again, as a failure must not pass unnoticed here

    def remove_leftovers(self) -> None:
        """Of our files, all that the manifest does not stand for. The folder must be locked."""
        with contextlib.suppress(UserError, OSError):  # nothing is judged by a damaged manifest
            manifest = self.read() if self.holds_a_run() else None
            in_use = manifest["files"] if manifest else None
            found = {path.name.removesuffix(files.PARTIAL) for path in self.path.glob("model-*")}
            for name in filter(_MODEL.fullmatch, sorted(found)):
                # Earlier releases set no mark, but a file that is half written tells as much.
                is_ours = self._mark(name).exists() or any(_half_written(self.path / name))
                if is_ours and name != in_use:
                    _remove_model(self.path / name)
                self._mark(name).unlink(missing_ok=True)
            if manifest:
                self._remove_unused_parts(manifest)

    def _remove_unused_parts(self, manifest: Manifest) -> None:
        stages = manifest["stages"]
        needed = [("sums", number) for number in (*manifest.get("undo", ()), len(stages))]
        for number, stage in enumerate(stages, start=1):
            if not stage.get("removed"):
                needed.append(("stage", number))
                if "features" in stage:  # format 1 keeps them in the stage
                    needed.append(("features", number))
        kept = {self._file(manifest, *each)[0] for each in needed}
        folder = self.path / manifest["files"]
        parts = [file for file in folder.iterdir() if _PART.fullmatch(file.name)]
        for file in {*_half_written(folder), *parts} - kept:
            files.remove(file)


def _half_written(folder: Path) -> list[Path]:
    return list(folder.rglob("*" + files.PARTIAL))


def _remove_model(folder: Path) -> None:
    """Anything that the user has put there stays."""
    shutil.rmtree(folder / "backbone", ignore_errors=True)
    with contextlib.suppress(OSError):
        parts = [file for file in folder.iterdir() if _PART.fullmatch(file.name)]
        for file in (*parts, *_half_written(folder)):
            file.unlink()
        folder.rmdir()


def _without_paths(manifest: Manifest) -> Manifest:
    """A run is shared, and where its data and its encoder once were is nobody's business."""
    settings = dict(manifest["settings"])
    for name in ("backbone", "text_backbone"):
        if is_absolute(settings.get(name, "")):
            settings[name] = ELIDED + shown(settings[name])
    stages = [s | {"data": shown(s["data"])} if "data" in s else s for s in manifest["stages"]]
    return manifest | {"settings": settings, "stages": stages}
