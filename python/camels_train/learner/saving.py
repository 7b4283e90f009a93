"""A learner in a run's folder."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

from torch import Tensor

from camels_train import isolation, sharing
from camels_train.config import fitting
from camels_train.config.options import changed
from camels_train.data import InputFormat
from camels_train.data.targets import TARGETS
from camels_train.devices import resolve_device
from camels_train.errors import UserError
from camels_train.learner import history, migration
from camels_train.learner.history import Record
from camels_train.learner.inputs import KINDS, Choice, Input
from camels_train.learner.learner import Learner
from camels_train.learner.network import Network
from camels_train.learner.seen import Seen
from camels_train.learner.stored_history import read_manifest
from camels_train.store import encoder_files, files
from camels_train.store.fit_folder import ELIDED, FitFolder
from camels_train.store.manifest import Manifest


class StoredRun:
    """Its stages share one encoder, which is read from the run's own folder."""

    def __init__(self, folder: FitFolder, device: str, own_encoder: Any = None) -> None:
        self._folder, self._own_encoder = folder, own_encoder
        self.manifest = read_manifest(folder)
        # A run that does not name its layers is from before there was a choice.
        flags = {"layers": "last"} | self.manifest["settings"] | {"device": device}
        own = folder.backbone_folder(self.manifest).absolute()
        if flags.get("text_backbone", "").startswith(ELIDED):
            flags["text_backbone"] = str(own / "text")
        if flags["backbone"].startswith(ELIDED):  # an estimator that fits anew takes the run's copy
            flags["backbone"] = str(
                next((f for f in (own / "image", own / "text") if f.is_dir()), own)
            )
        self._settings, self._reading = fitting.resolve(flags)
        self._encoder: Input | None = None

    @property
    def newest_id(self) -> str:
        return str(self.manifest["stages"][-1]["id"])

    def refresh(self) -> bool:
        """Reads the manifest again, to follow the run's changes. False if it has been replaced."""
        manifest = read_manifest(self._folder)
        if manifest["stages"][0]["id"] != self.manifest["stages"][0]["id"]:
            return False
        self.manifest = manifest
        self._settings = changed(self._settings, adapt=manifest["settings"]["adapt"])
        return True

    def newest(self) -> Learner:
        return self.with_sums(len(self.manifest["stages"]))

    def with_sums(self, number: int) -> Learner:
        """With all that it needs in order to learn on."""
        return self.stage(number, self._folder.read_part(self.manifest, "sums", number))

    @isolation.isolated()
    def stage(self, number: int, sums: dict[str, Any] | None = None) -> Learner:
        """One whose model has not been removed. Without ``sums`` it can only predict."""
        record = self.manifest["stages"][number - 1]
        stored = self._folder.read_part(self.manifest, "stage", number)
        matrices = {}  # format 1 keeps them in each stage
        if "features" in record:
            matrices = self._folder.read_part(self.manifest, "features", number)["heads"]
        elif sums is None and number == len(self.manifest["stages"]):
            return self.with_sums(number)  # which has the means that `known` needs
        backbone = self._folder.backbone_folder(self.manifest)
        if self._settings.backbone and not backbone.is_dir():
            raise UserError(f"{backbone} is gone, and the run needs the encoder that it held.")
        with files.loading_state(self._folder.path):
            if stored["format_version"] == 1:
                sums = sums and migration.sums_from_version_1(sums, stored, self.manifest)
                stored = migration.stage_from_version_1(stored, self.manifest, backbone)
            inputs = InputFormat(**stored["inputs"], **(sums["tallies"] if sums else {}))
            if self._encoder is None:
                self._encoder = self._open_encoder(backbone, stored["encoder"], inputs)
            if framed := self._encoder.image_format():
                inputs = dataclasses.replace(framed, levels=inputs.levels, layout=inputs.layout)
            target = TARGETS[stored["target"].pop("kind")](
                **stored["target"], **(sums.get("target", {}) if sums else {})
            )
            model = stored["model"]
            model["trained"] = migration.with_todays_names(model["trained"], self._encoder)
            trained = list(model["trained"])
            coder = self._encoder.coder(inputs, self._reading)
            network = Network(self._encoder, coder, model["width"], target, self._settings, trained)
            network.restore(model, matrices, sums)
            learner = Learner(network, target, inputs, self._reading, self._settings)
            learner.history = self.manifest["stages"][:number]
            learner.steps, learner.label_type = record["step"], stored["label_type"]
            if sums:
                learner.seen = Seen.restored(sums["seen"])
        return learner

    def _open_encoder(self, folder: Path, state: dict[str, Any], inputs: InputFormat) -> Input:
        kind = KINDS[self.manifest["modality"]]
        if self._own_encoder is not None and not kind.is_own:
            raise UserError(f"{self._folder.path} holds its own encoder, so it takes none.")
        own = self._own_encoder if kind.is_own else self.manifest["settings"]["backbone"]
        choice = Choice(own, self._reading.image_size, text_encoder=self._settings.text_backbone)
        encoder = kind.load(folder, state, inputs, choice)
        encoder.place(resolve_device(self._settings.device, sharing.ranks()))
        return encoder


def continues(learner: Learner, folder: FitFolder) -> bool:
    """Whether the learner has learned all that the folder's run has."""
    if not folder.holds_a_run():
        return False
    newest = folder.read()["stages"][-1]["id"]
    return any(record["id"] == newest for record in learner.history)


def add_stage(learner: Learner, folder: FitFolder) -> None:
    """Stores all that has changed since the run's newest stage."""
    manifest = read_manifest(folder)
    ids = [record["id"] for record in learner.history]
    if unsaved := learner.history[ids.index(manifest["stages"][-1]["id"]) + 1 :]:
        _commit(learner, folder, manifest, unsaved)


def save_as_new_run(learner: Learner, folder: FitFolder) -> None:
    """It replaces any run in the folder."""
    encoder = learner.network.encoder
    settings = fitting.inherited(learner.settings, learner.reading) | encoder.names()
    with folder.new_files() as name:
        manifest = {"files": name, "settings": settings, "modality": encoder.kind}
        manifest |= {"stages": [], "undo": []}
        try:
            encoder.save(folder.backbone_folder(manifest))
            encoder_files.follow_umask(folder.backbone_folder(manifest))
        except Exception as error:  # safetensors has its own type for a full disk
            raise UserError(f"Could not store the encoder in {folder.path} ({error}).") from error
        _commit(learner, folder, manifest, learner.history)


def _commit(learner: Learner, folder: FitFolder, manifest: Manifest, steps: list[Record]) -> None:
    model, matrices, sums = learner.network.stored()
    inputs = {
        each.name: getattr(learner.inputs, each.name) for each in dataclasses.fields(InputFormat)
    }
    # The hashes of rare values are not needed to predict, so earlier stages do not keep them.
    sums["tallies"] = {name: inputs.pop(name) for name in ("tallies", "salt")}
    sums["seen"] = learner.seen.stored()
    target, sums["target"] = learner.target.stored()
    stage = {
        "inputs": inputs,
        "encoder": learner.network.encoder.state(),
        "target": target,
        "label_type": learner.label_type,
        "model": model,
    }
    stages = history.with_only(manifest["stages"], history.class_names(learner.history))
    for record in history.for_storing(steps):
        stages = history.followed_by(stages, record | {"stage": len(stages) + 1})
    stages[-1]["features"] = _digest(matrices)
    has_erased = any(step["change"] == "forget" for step in steps)
    undo = [] if has_erased else _kept_for_undo(manifest, stages, learner.settings.undo_depth)
    settings = manifest["settings"] | {"adapt": learner.settings.adapt}
    folder.commit(
        manifest | {"settings": settings, "stages": stages, "undo": undo},
        {"features": {"heads": matrices}, "stage": stage, "sums": sums},
        is_new=not manifest["stages"],
        removes_stages=any(step["change"] in ("forget", "undo") for step in steps),
    )


def _digest(matrices: dict[str, dict[str, Tensor]]) -> str:
    digest = hashlib.sha256()
    for matrix in (matrix for own in matrices.values() for matrix in own.values()):
        digest.update(repr(matrix.shape).encode() + matrix.numpy().tobytes())
    return digest.hexdigest()[:16]


def _kept_for_undo(before: Manifest, stages: list[Record], depth: int) -> list[int]:
    """The stages whose sums stay, so that the change after each can be taken back."""
    kept = [
        number
        for number in (*before["undo"], len(before["stages"]))
        if number
        and not stages[number - 1]["removed"]
        and any(map(history.stands, stages[number:]))
    ]
    return kept[max(len(kept) - depth, 0) :]
