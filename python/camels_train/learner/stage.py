"""Learning one stage, and scoring it on what there is to score it on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from camels_train import progress, seeding
from camels_train.config.fitting import FitSettings
from camels_train.config.settings import Settings
from camels_train.data import Samples
from camels_train.errors import UserError
from camels_train.learner import adapting, embedding, reading
from camels_train.learner.network import Network
from camels_train.learner.outliers import fit_without_outliers

_ROWS_AT_ONCE = 4096
_HELD_OUT_SHARE = 1 / 8


@dataclass
class _Scored:
    """Rows as the trunk gives them, and their embeddings by the network as it is now."""

    hidden: Samples
    embeddings: list[Tensor]


class Stage:
    """Changes ``network`` and ``memories``, which hold ``known`` classes so far."""

    def __init__(
        self,
        network: Network,
        memories: adapting.Memories | None,
        data: reading.StageData,
        settings: Settings,
        number: int,
        known: int,
    ) -> None:
        self._network, self._memories, self._data = network, memories, data
        self._settings, self._cache = FitSettings.pick(settings), settings["image_cache"]
        self._number, self._known = number, known

    def _through_trunk(self, samples: Samples) -> Samples:
        return embedding.through_trunk(self._network.encoder, samples, self._cache)

    def _embedded(self, hidden: Samples) -> _Scored:
        network = self._network
        step = "" if network.adapted is None else "embedding"
        embeddings = embedding.in_batches(network.encoder, network.embed, hidden, step)
        for z in embeddings:
            if not (is_finite := z.square().isfinite().all(dim=1)).all():
                row = int(is_finite.int().argmin()) + 1
                raise UserError(f"Sample {row} is too far from the range that the model takes.")
        return _Scored(hidden, embeddings)

    @torch.no_grad()
    def _score(self, rows: _Scored, mask: Tensor, trial: bool = False) -> dict[str, Any] | None:
        """The accuracy, or the mean absolute error in the target's own units."""
        if not mask.any():
            return None
        total, target = 0.0, self._data.inputs.target
        for some in mask.nonzero()[:, 0].split(_ROWS_AT_ONCE):
            outputs = self._network.outputs([z[some] for z in rows.embeddings], trial)
            y = rows.hidden.y[some]
            each = (outputs[:, 0] - y).abs() * target[1] if target else outputs.argmax(dim=1) == y
            total += float(each.sum())
        return {"rows": int(mask.sum()), "score": total / int(mask.sum())}

    def _is_old(self, rows: _Scored) -> Tensor:
        return (rows.hidden.classes < self._known) & (self._number > 1)

    def _held_out(self, z: Tensor) -> Tensor:
        if self._network.head.normalize:
            return self._network.head.is_held_out(z)
        # A table may have few distinct rows, and all of one kind must not be held out together.
        generator = seeding.generator(self._settings.seed, "held out", self._number)
        return torch.rand(len(z), generator=generator) < _HELD_OUT_SHARE

    def _stored(self, name: str) -> Samples | None:
        samples = adapting.contents(getattr(self._memories, name)) if self._memories else None
        return self._through_trunk(samples) if samples else None

    def _learn(self, own: _Scored, held_out: Tensor) -> bool:
        """Gives whether the encoder moved."""
        network, settings = self._network, self._settings
        if self._data.inputs.target and not settings.keep_outliers:
            network.head = fit_without_outliers(
                network.head, own.embeddings[0], own.hidden.y, held_out
            )
            return False
        has_two_classes = len(self._data.classes) > 1
        is_enough = int((~held_out).sum()) >= adapting.FEWEST_ROWS and has_two_classes
        if moves := bool(self._memories and settings.epochs and is_enough):
            own.embeddings[1] = adapting.adapt(
                network,
                own.hidden,
                own.embeddings[1],
                held_out,
                self._stored("replay"),
                settings,
                self._number,
            )
        for head, z in zip((network.head, network.adapted_head), own.embeddings, strict=False):
            assert head is not None
            for rows in torch.arange(len(z)).split(_ROWS_AT_ONCE):
                head.update(z[rows], own.hidden.y[rows], held_out=held_out[rows])
                progress.report("fitting the head", int(rows[-1]) + 1, len(z))
            head.solve()
        return moves

    def _mix(self, own: _Scored, held_out: Tensor, checks: _Scored | None, moved: bool) -> None:
        """The stage's own held-out rows count for no more than its share of the stages."""
        rows = held_out.nonzero()[:, 0]
        parts = []
        if checks:
            new_share = max(1 - self._known / len(self._data.classes), 1 / self._number)
            most = round(len(checks.hidden) * new_share / (1 - new_share))
            generator = seeding.generator(self._settings.seed, "checks", self._number)
            rows = rows[torch.randperm(len(rows), generator=generator)[:most]]
            parts.append([*checks.embeddings, checks.hidden.y])
        parts.append([values[rows] for values in (*own.embeddings, own.hidden.y)])
        *embeddings, y = (torch.cat(values) for values in zip(*parts, strict=True))
        self._network.mixture = adapting.choose_mixture(self._network, embeddings, y, moved)

    def run(self, samples: Samples, hidden: Samples, test: Samples | None) -> dict[str, Any]:
        """``hidden`` is what the trunk gives for ``samples``. Gives the scores for the record."""
        own = self._embedded(hidden)
        held_out = self._held_out(own.embeddings[0])
        others = {
            "test": self._through_trunk(test) if test else None,
            "stored": self._stored("check"),
        }
        scored = {name: self._embedded(rows) for name, rows in others.items() if rows}

        def on_old_classes() -> dict[str, Any]:
            # Stored rows are held-out ones, which the whole solution has learned.
            return {n: self._score(r, self._is_old(r), n == "stored") for n, r in scored.items()}

        ahead, before = self._score(own, self._is_old(own)), on_old_classes()
        if moved := self._learn(own, held_out):
            scored = {name: self._embedded(rows.hidden) for name, rows in scored.items()}
        if self._memories:
            self._mix(own, held_out, scored.get("stored"), moved)
            self._memories.add(samples, held_out, self._number)
        earlier = [
            {
                "source": name,
                "rows": now["rows"],
                "before": before[name]["score"],
                "after": now["score"],
            }
            for name, now in on_old_classes().items()
            if now
        ]
        tested, mixture = scored.get("test"), self._network.mixture
        return {
            "ahead": ahead,
            "held_out": self._score(own, held_out, trial=True),
            "test": tested
            and self._score(tested, torch.ones(len(tested.hidden), dtype=torch.bool)),
            "earlier": next(iter(earlier), None),
            "regularization": self._network.head.regularization,
            "encoder_moved": moved,
            "adapted_share": mixture[1] / sum(mixture) if self._memories else None,
        }
