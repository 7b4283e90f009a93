"""Opening a run of `camels fit`, and predicting with any of its stages."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from camels_train import seeding
from camels_train.config import fitting
from camels_train.data import InputFormat, Samples
from camels_train.devices import resolve_device
from camels_train.errors import UserError
from camels_train.learner import embedding
from camels_train.learner.network import Encoder, Network
from camels_train.learner.pretrained import ImageEncoder, Pretrained, open_backbone
from camels_train.predictor import Predictor
from camels_train.store import files
from camels_train.store.fit_folder import FitFolder


class FittedPredictor(Predictor):
    network: Network

    def __init__(
        self, network: Network, classes: list[str], inputs: InputFormat, settings: Mapping[str, Any]
    ) -> None:
        super().__init__(network, classes, inputs, fitting.for_reading(settings))

    def _finish(self, hidden: Tensor) -> list[Tensor]:
        embeddings = self.network.embed(hidden)
        return [self.network.outputs(embeddings), embeddings[-1]]

    def _forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs, z = self._finish(self.network.encoder.trunk(x))
        return outputs, z

    def _prepared(self, samples: Samples, texts: list[str] | None) -> Samples:
        encoder = self.network.encoder
        tokens = embedding.with_tokens(encoder, samples, texts)
        return embedding.through_trunk(encoder, tokens, self._reading.image_cache)

    def _outputs(self, prepared: Samples) -> tuple[Tensor, Tensor]:
        outputs, z = embedding.in_batches(self.network.encoder, self._finish, prepared, "scoring")
        return outputs, z


def make_encoder(
    backbone: Pretrained | None, inputs: InputFormat, settings: Mapping[str, Any]
) -> Encoder:
    device = resolve_device(settings["device"])
    if isinstance(backbone, ImageEncoder):
        backbone.pixels.white = inputs.scale
    encoder = Encoder(backbone, inputs, settings["adapt"])
    encoder.place(device)
    return encoder


class FittedRun:
    """Its stages share one encoder, which is read from the run's own folder."""

    def __init__(self, folder: FitFolder, device: str) -> None:
        self.folder, self.manifest = folder, folder.read()
        self.settings = fitting.completed(self.manifest["settings"] | {"device": device})
        self.stages = len(self.manifest["stages"])
        self._encoder: Encoder | None = None

    def _open_encoder(self, inputs: InputFormat) -> Encoder:
        modality, backbone = self.manifest["modality"], None
        if modality in fitting.DEFAULT_BACKBONES:
            if not (folder := self.folder.backbone_folder(self.manifest)).is_dir():
                raise UserError(f"{folder} is gone, and the run needs the encoder that it held.")
            backbone = open_backbone(str(folder.resolve()), modality, self.settings["image_size"])
        return make_encoder(backbone, inputs, self.settings)

    def model(self, stage: int, sums: Mapping[str, Any] | None = None) -> FittedPredictor:
        stored = self.folder.read_part(self.manifest, "stage", stage)
        with (
            seeding.restoring_afterwards(torch.device("cpu")),
            files.loading_state(self.folder.path),
        ):
            inputs = InputFormat(**stored["inputs"])
            self._encoder = self._encoder or self._open_encoder(inputs)
            width, modality = stored["model"]["width"], self.manifest["modality"]
            network = Network(self._encoder, width, modality, self.settings)
            network.restore(stored["model"], sums)
            return FittedPredictor(network, stored["classes"], inputs, self.settings)
