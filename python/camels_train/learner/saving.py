"""A learner in a run's folder."""

import dataclasses
from pathlib import Path
from typing import Any

from camels_train import isolation
from camels_train.config import fitting
from camels_train.data import InputFormat
from camels_train.data.targets import TARGETS
from camels_train.devices import resolve_device
from camels_train.errors import UserError
from camels_train.learner import migration
from camels_train.learner.inputs import KINDS, Choice, Input
from camels_train.learner.learner import Learner, Record
from camels_train.learner.network import Network
from camels_train.learner.stage_data import Seen
from camels_train.store import encoder_files, files
from camels_train.store.fit_folder import ELIDED, FitFolder
from camels_train.store.manifest import Manifest


def read_manifest(folder: FitFolder) -> Manifest:
    manifest = folder.read()
    with files.reading(folder.manifest_file):
        if manifest["format_version"] == 1:
            return migration.manifest_from_version_1(manifest)
    return manifest


class StoredRun:
    """Its stages share one encoder, which is read from the run's own folder."""

    def __init__(self, folder: FitFolder, device: str, own_encoder: Any = None) -> None:
        self._folder, self._own_encoder = folder, own_encoder
        self.manifest = read_manifest(folder)
        flags = self.manifest["settings"] | {"device": device}
        if flags["backbone"].startswith(ELIDED):  # an estimator that fits anew takes the run's copy
            flags["backbone"] = str(folder.backbone_folder(self.manifest).absolute())
        self._settings, self._reading = fitting.resolve(flags)
        self._encoder: Input | None = None

    def newest(self) -> Learner:
        """With all that it needs in order to learn on."""
        number = len(self.manifest["stages"])
        return self.stage(number, self._folder.read_part(self.manifest, "sums", number))

    @isolation.isolated()
    def stage(self, number: int, sums: dict[str, Any] | None = None) -> Learner:
        """Without ``sums`` it can only predict."""
        stored = self._folder.read_part(self.manifest, "stage", number)
        backbone = self._folder.backbone_folder(self.manifest)
        if self._settings.backbone and not backbone.is_dir():
            raise UserError(f"{backbone} is gone, and the run needs the encoder that it held.")
        with files.loading_state(self._folder.path):
            if stored["format_version"] == 1:
                sums = sums and migration.sums_from_version_1(sums, stored, self.manifest)
                stored = migration.stage_from_version_1(stored, number, self.manifest, backbone)
            inputs = InputFormat(**stored["inputs"], **(sums["tallies"] if sums else {}))
            if self._encoder is None:
                self._encoder = self._open_encoder(backbone, stored["encoder"], inputs)
            if framed := self._encoder.image_format():
                inputs = dataclasses.replace(framed, levels=inputs.levels)
            target = TARGETS[stored["target"].pop("kind")](**stored["target"])
            model = stored["model"]
            model["trained"] = migration.with_todays_names(model["trained"], self._encoder)
            trained = list(model["trained"])
            coder = self._encoder.coder(inputs, self._reading)
            network = Network(self._encoder, coder, model["width"], target, self._settings, trained)
            network.restore(model, sums)
            learner = Learner(network, target, inputs, self._reading, self._settings)
            learner.history = self.manifest["stages"][:number]
            learner.steps, learner.label_type = stored["steps"], stored["label_type"]
            if sums:
                learner.seen = Seen.restored(sums["seen"])
        return learner

    def _open_encoder(self, folder: Path, state: dict[str, Any], inputs: InputFormat) -> Input:
        kind = KINDS[self.manifest["modality"]]
        if self._own_encoder is not None and not kind.is_own:
            raise UserError(f"{self._folder.path} holds its own encoder, so it takes none.")
        own = self._own_encoder if kind.is_own else self.manifest["settings"]["backbone"]
        encoder = kind.load(folder, state, inputs, Choice(own, self._reading.image_size))
        encoder.place(resolve_device(self._settings.device))
        return encoder


def continues(learner: Learner, folder: FitFolder) -> bool:
    """Whether the learner has learned all that the folder's run has."""
    if not folder.holds_a_run():
        return False
    newest = folder.read()["stages"][-1]["id"]
    return any(record["id"] == newest for record in learner.history)


def add_stage(learner: Learner, folder: FitFolder) -> None:
    """Stores all that was learned since the run's newest stage, as one further stage."""
    manifest = read_manifest(folder)
    ids = [record["id"] for record in learner.history]
    if unsaved := learner.history[ids.index(manifest["stages"][-1]["id"]) + 1 :]:
        _commit(learner, folder, manifest, unsaved)


def save_as_new_run(learner: Learner, folder: FitFolder) -> None:
    """It has one stage, and replaces any run in the folder."""
    encoder = learner.network.encoder
    settings = fitting.inherited(learner.settings, learner.reading) | {"backbone": encoder.name}
    with folder.new_files() as name:
        manifest = {"files": name, "settings": settings, "modality": encoder.kind, "stages": []}
        try:
            encoder.save(folder.backbone_folder(manifest))
            encoder_files.follow_umask(folder.backbone_folder(manifest))
        except Exception as error:  # safetensors has its own type for a full disk
            raise UserError(f"Could not store the encoder in {folder.path} ({error}).") from error
        _commit(learner, folder, manifest, learner.history)


def _commit(learner: Learner, folder: FitFolder, manifest: Manifest, steps: list[Record]) -> None:
    record = _joined(steps) | {"stage": len(manifest["stages"]) + 1}
    model, sums = learner.network.stored()
    inputs = {
        each.name: getattr(learner.inputs, each.name) for each in dataclasses.fields(InputFormat)
    }
    # The hashes of rare values are not needed to predict, so earlier stages do not keep them.
    sums["tallies"] = {name: inputs.pop(name) for name in ("tallies", "salt")}
    sums["seen"] = learner.seen.stored()
    stage = {
        "inputs": inputs,
        "encoder": learner.network.encoder.state(),
        "target": {"kind": learner.target.kind, **dataclasses.asdict(learner.target)},
        "label_type": learner.label_type,
        "steps": learner.steps,
        "model": model,
    }
    folder.commit(
        manifest | {"stages": [*manifest["stages"], record]}, {"stage": stage, "sums": sums}
    )


def _joined(steps: list[Record]) -> Record:
    """One record for several steps. The scores of one of them would not describe the whole."""
    if len(steps) == 1:
        return steps[0]
    joined = steps[-1] | dict.fromkeys(["ahead", "held_out", "test", "earlier"])
    for key in ("rows", "known_rows", "seconds"):
        joined[key] = sum(step[key] for step in steps)
    for key in ("new_classes", "digests"):
        joined[key] = [each for step in steps for each in step[key]]
    return joined | {"encoder_moved": any(step["encoder_moved"] for step in steps)}
