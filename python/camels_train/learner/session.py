"""`fit` and `learn`, from the settings to the stored stage."""

import contextlib
import dataclasses
import time
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from camels_train import isolation
from camels_train.config import fitting
from camels_train.config.settings import FROM_PYTHON, Settings, flag, shown
from camels_train.config.unused import describe_unused, unread
from camels_train.data import InMemory, Prior, Samples
from camels_train.data.source import ForFit
from camels_train.devices import resolve_device
from camels_train.distributed import current_ranks
from camels_train.errors import AlreadyLearned, UserError
from camels_train.experiments.runs.folder import RunFolder
from camels_train.learner import embedding, reading, summary
from camels_train.learner.adapting import Memories
from camels_train.learner.model import FittedPredictor, FittedRun, make_encoder
from camels_train.learner.network import Encoder, Network
from camels_train.learner.pretrained import ImageEncoder, Pretrained, open_backbone
from camels_train.learner.stage import Stage
from camels_train.results import Results
from camels_train.store import files
from camels_train.store.fit_folder import FitFolder, Manifest

_MOST_BY_CHANCE = 3  # rows of a stage that may well be those of an earlier one


class StageResults(Results):
    """A stage's entry in fit.json, with the ``model`` and the run's ``folder``."""

    def __repr__(self) -> str:
        return f"<{' '.join(summary.sentences(self))}>"


@dataclass(frozen=True)
class Call:
    given: Settings
    data: Any  # from Python, and not a path
    test: Any
    on_note: Callable[[str], None]

    @property
    def in_memory(self) -> InMemory | None:
        return reading.in_memory(self.data, self.test)

    def settings(self, inherited: Settings) -> Settings:
        if self.data is None and not self.given.get("data"):
            raise UserError("Give the data to learn from, with --data.")
        if current_ranks().size > 1:
            raise UserError(
                "A run of `camels fit` learns in one process. Start it without torchrun."
            )
        own = {} if self.data is None else {"data": FROM_PYTHON + "data"}
        settings = fitting.completed(inherited | self.given | own)
        resolve_device(settings["device"])
        return settings


def _backbone(settings: Settings, modality: str) -> Pretrained:
    settings["backbone"] = settings["backbone"] or fitting.DEFAULT_BACKBONES[modality]
    assert modality in ("images", "text")
    return open_backbone(settings["backbone"], modality, settings["image_size"])  # type: ignore[arg-type]


def _refuse_occupied(folder: FitFolder, overwrite: bool) -> None:
    if RunFolder(folder.path).is_occupied() or RunFolder(folder.path).holds_seeds():
        raise UserError(f"{folder.path} holds a run of `camels train`. Choose another folder.")
    if folder.holds_a_run():
        if not overwrite:
            raise UserError(
                f"{folder.path} already holds a run. Add to it with `camels learn`, replace it "
                "with --overwrite, or choose another folder."
            )
    elif folder.manifest_file.exists():
        raise UserError(
            f"{folder.manifest_file} was not written by camels, and a run there would replace it. "
            "Move it away, or choose another folder."
        )


def _announce(call: Call, data: reading.StageData, settings: Settings, modality: str) -> None:
    for note in data.notes:
        call.on_note(note)
    read = (*data.source.settings_read, *(["image_size"] if modality == "images" else []))
    given = [name for name in call.given if name != "target"]
    sentences = describe_unused(given, [unread(read, settings["data"])])
    unused = {} if settings["adapt"] else dict.fromkeys(fitting.FOR_ADAPTING, "without --adapt")
    unused |= {} if modality == "text" else {"text_column": "for data that is no table"}
    unused |= (
        {"class_weights": "for a numeric target"}
        if data.inputs.target
        else {"keep_outliers": "for classes"}
    )
    sentences += [f"{flag(n)} is not used {unused[n]}." for n in call.given if n in unused]
    for sentence in sentences:
        warnings.warn(sentence, stacklevel=1)


def _inputs(
    encoder: Encoder, data: reading.StageData, settings: Settings
) -> tuple[Samples, Samples, Samples | None]:
    """The stage's rows, what the trunk gives for them, and any test rows."""
    samples = embedding.with_tokens(encoder, data.samples, data.source.train.texts)
    test = None
    if part := data.source.test:
        test = embedding.with_tokens(
            encoder, reading.samples_of(part, data.inputs, data.classes), part.texts
        )
    return samples, embedding.through_trunk(encoder, samples, settings["image_cache"]), test


def _store(
    folder: FitFolder,
    manifest: Manifest,
    model: FittedPredictor,
    memories: Memories | None,
    data: reading.StageData,
    scores: dict[str, Any],
    settings: Settings,
) -> StageResults:
    known = sum(len(stage["new_classes"]) for stage in manifest["stages"])
    record = {
        "stage": len(manifest["stages"]) + 1,
        "id": uuid.uuid4().hex,
        "data": shown(settings["data"]),
        "rows": len(data.samples),
        "measure": "error" if data.inputs.target else "accuracy",
        "new_classes": [] if data.inputs.target else data.classes[known:],
        **scores,
    }
    kept = {name: settings[name] for name in settings if name not in fitting.NOT_INHERITED}
    predicting, sums = model.network.stored()
    folder.commit(
        {"settings": kept} | manifest | {"stages": [*manifest["stages"], record]},
        {
            "stage": {
                "classes": data.classes,
                "inputs": dataclasses.asdict(data.inputs),
                "model": predicting,
            },
            "sums": {"heads": sums, "memories": memories and memories.state_dict()},
        },
    )
    return StageResults(record, model, folder.path)


def _read_first(call: Call, settings: Settings) -> tuple[reading.StageData, str, Pretrained | None]:
    backbone, wishes = None, ForFit(settings["text_column"])
    if 0 < settings["image_size"] < 8:
        raise UserError(f"--image-size must be at least 8, got {settings['image_size']}.")
    if call.data is None and Path(settings["data"]).expanduser().is_dir():
        backbone = _backbone(settings, "images")
        assert isinstance(backbone, ImageEncoder)
        wishes = ForFit(images=backbone.files)
    data = reading.read(settings, Prior(for_fit=wishes), call.in_memory, "target" not in call.given)
    modality = reading.modality_of(data.inputs)
    if settings["class_weights"] == "auto":
        settings["class_weights"] = "by-size" if modality == "columns" else "equal"
    if settings["adapt"] and data.inputs.target:
        raise UserError("--adapt learns classes, and this target is a number. Leave it out.")
    if modality in fitting.DEFAULT_BACKBONES:
        backbone = backbone or _backbone(settings, modality)
        data.notes.append(f"  Encoder: {settings['backbone']}")
        return data, modality, backbone
    for name in (name for name in ("backbone", "adapt") if settings[name]):
        raise UserError(
            f"{flag(name)} is for images and text, and {shown(settings['data'])} holds {modality}. "
            "If one of its columns is the text, name that in --text-column."
        )
    read_as = {"columns": "standardised columns", "embeddings": "embeddings, scaled to unit length"}
    data.notes.append(f"  No encoder: the inputs are taken as {read_as[modality]}")
    return data, modality, None


def fit(folder: FitFolder, call: Call, overwrite: bool) -> StageResults:
    started, settings = time.perf_counter(), call.settings({})
    _refuse_occupied(folder, overwrite)
    with isolation.isolated(), contextlib.ExitStack() as stack:
        data, modality, backbone = _read_first(call, settings)
        _announce(call, data, settings, modality)
        stack.enter_context(RunFolder(folder.path).claimed())
        _refuse_occupied(folder, overwrite)
        manifest = {"id": uuid.uuid4().hex, "files": stack.enter_context(folder.new_files())}
        if backbone:
            try:
                backbone.save(folder.backbone_folder(manifest))
            except Exception as error:  # safetensors has its own type for a full disk
                raise UserError(
                    f"Could not store the encoder in {folder.path} ({error})."
                ) from error
        encoder = make_encoder(backbone, data.inputs, settings)
        samples, hidden, test = _inputs(encoder, data, settings)
        with torch.no_grad():
            width = encoder.tail(hidden.take(torch.arange(1)).x.to(encoder.device)).shape[1]
        network = Network(encoder, width, modality, settings)
        memories = _memories(settings, modality)
        scores = Stage(network, memories, data, settings, 1, 0).run(samples, hidden, test)
        scores |= {"digest": data.digest(), "seconds": time.perf_counter() - started}
        model = FittedPredictor(network, data.classes, data.inputs, settings)
        first = manifest | {"modality": modality, "stages": []}
        results = _store(folder, first, model, memories, data, scores, settings)
    for left in (folder.path / name for name in ("model.onnx", "report")):
        if overwrite and left.exists():
            warnings.warn(f"{left} is of the run that was replaced. Make it anew.", stacklevel=1)
    return results


def _memories(settings: Settings, modality: str) -> Memories | None:
    own = fitting.FitSettings.pick(settings)
    return Memories(own, modality == "text") if own.adapt else None


def learn(folder: FitFolder, call: Call) -> StageResults:
    started = time.perf_counter()
    with isolation.isolated(), RunFolder(folder.path).claimed():
        settings = call.settings(folder.read()["settings"])
        run = FittedRun(folder, settings["device"])
        sums = folder.read_part(run.manifest, "sums", run.stages)
        before, modality = run.model(run.stages, sums.pop("heads")), run.manifest["modality"]
        if memories := _memories(settings, modality):
            with files.loading_state(folder.path):
                memories.load_state_dict(sums.pop("memories"))
        data = reading.read(settings, Prior(before._inputs, before.classes), call.in_memory, False)
        digest = data.digest()
        same = (stage for stage in run.manifest["stages"] if stage["digest"] == digest)
        for stage in same if len(data.samples) > _MOST_BY_CHANCE else ():
            raise AlreadyLearned(
                f"Stage {stage['stage']} has learned this data already, and it would count twice."
            )
        _announce(call, data, settings, modality)
        network = before.network
        stage = Stage(network, memories, data, settings, run.stages + 1, len(before.classes))
        scores = stage.run(*_inputs(network.encoder, data, settings))
        scores |= {"digest": digest, "seconds": time.perf_counter() - started}
        model = FittedPredictor(network, data.classes, data.inputs, settings)
        return _store(folder, run.manifest, model, memories, data, scores, settings)
