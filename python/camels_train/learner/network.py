"""A fitted model's modules: an encoder, its closed-form head, and any adapted pair of both."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from camels_ext.head import RidgeHead
from camels_train.config.fitting import FitSettings
from camels_train.data import InputFormat
from camels_train.learner.pretrained import Pretrained

_CATEGORIES_AT_FULL_WEIGHT = 4


class Columns(nn.Module):
    """A table's rows, with each category one-hot."""

    weights: Tensor

    def __init__(self, inputs: InputFormat) -> None:
        super().__init__()
        self.inputs = inputs
        counts = torch.tensor(inputs.input_counts)
        # Otherwise a column with many categories would set each row apart from all others.
        sizes = torch.ones(len(counts))
        for place, kind in enumerate((inputs.kinds or {}).values()):
            sizes[place] = kind.get("at_first", 1)
        weights = (_CATEGORIES_AT_FULL_WEIGHT / sizes).clamp(max=1).sqrt()
        weights = weights.repeat_interleave(counts) * math.sqrt(counts.sum() / len(counts))
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.inputs.scaled(x) * self.weights


class Encoder(nn.Module):
    """What all stages of a run share. The trunk is as much of it as never changes."""

    def __init__(self, backbone: Pretrained | None, inputs: InputFormat, adapt: bool) -> None:
        super().__init__()
        self.backbone = backbone
        self.trunk: nn.Module = nn.Identity()
        self.tail: nn.Module = nn.Identity()
        if backbone is None:
            self.tail = Columns(inputs)
        elif adapt:
            self.trunk, self.tail = backbone.split()
        else:
            self.trunk = backbone
        self.device = torch.device("cpu")

    def place(self, device: torch.device) -> None:
        self.device = device
        self.to(device)

    def adaptable_tail(self) -> tuple[nn.Module, dict[str, nn.Parameter]]:
        """A copy of the tail, and the weights in which it may differ. It shares the others."""
        assert self.backbone is not None
        originals = self.backbone.last_stage()
        own = {n: nn.Parameter(w.clone(), requires_grad=False) for n, w in originals.items()}
        copies: dict[int, Any] = {id(weight): weight for weight in self.parameters()}
        copies |= {id(originals[name]): weight for name, weight in own.items()}
        return copy.deepcopy(self.tail, copies), own


class Network(nn.Module):
    """Maps inputs, as they are held, to logits or a standardised number. Its heads are on the CPU.

    Attributes:
        encoder: The frozen encoder.
        head: The `RidgeHead` on its embeddings.
        adapted: With --adapt, the encoder's tail as it has learned.
        adapted_head: The head on that.
        mixture: What the two heads' logits are multiplied by, before they are added.
    """

    def __init__(
        self, encoder: Encoder, width: int, modality: str, settings: Mapping[str, Any]
    ) -> None:
        super().__init__()
        own = FitSettings.pick(settings)

        def head(seed: int) -> RidgeHead:
            return RidgeHead(
                width,
                target="classes" if settings["target"] == "classes" else "numbers",
                random_features=own.random_features,
                normalize=modality != "columns",
                balance=own.class_weights == "equal",
                seed=seed,
            )

        self.encoder, self.head = encoder, head(own.seed)
        self.adapted: nn.Module | None
        self.adapted, self.trained = encoder.adaptable_tail() if own.adapt else (None, {})
        self.adapted_head = head(own.seed ^ 1) if own.adapt else None
        self.mixture = [1.0, 0.0]
        self.eval()

    def embed(self, hidden: Tensor) -> list[Tensor]:
        """From the trunk's output: the frozen embeddings, and any adapted ones, on the CPU."""
        hidden = hidden.to(self.encoder.device)
        return [
            tail(hidden).cpu() for tail in (self.encoder.tail, self.adapted) if tail is not None
        ]

    def outputs(self, embeddings: list[Tensor], trial: bool = False) -> Tensor:
        outputs: Tensor = self.head(embeddings[0], trial=trial)
        if self.adapted_head is None or not self.mixture[1]:
            return outputs
        adapted: Tensor = self.mixture[1] * self.adapted_head(embeddings[1], trial=trial)
        return adapted + self.mixture[0] * outputs if self.mixture[0] else adapted

    def forward(self, x: Tensor) -> Tensor:
        return self.outputs(self.embed(self.encoder.trunk(x.to(self.encoder.device))))

    def _heads(self) -> dict[str, RidgeHead]:
        heads = {"head": self.head, "adapted_head": self.adapted_head}
        return {name: head for name, head in heads.items() if head is not None}

    def stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What it needs in order to predict, and what else it needs in order to learn on."""
        model: dict[str, Any] = {"width": self.head.in_features, "mixture": self.mixture}
        model["trained"] = {name: weight.detach().cpu() for name, weight in self.trained.items()}
        sums = {}
        for name, head in self._heads().items():
            model[name] = dict(head.state_dict())
            sums[name] = {k: model[name].pop(k) for k in list(model[name]) if k.startswith("sums.")}
        return model, sums

    @torch.no_grad()
    def restore(self, model: Mapping[str, Any], sums: Mapping[str, Any] | None = None) -> None:
        self.mixture = list(model["mixture"])
        for name, weight in self.trained.items():
            weight.copy_(model["trained"][name])
        for name, head in self._heads().items():
            head.load_state_dict(model[name] | (sums[name] if sums else {}))
