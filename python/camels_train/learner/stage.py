"""Learning one stage, and scoring it on what there is to score it on."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camels_ext.head import RidgeHead
from camels_ext.memory import ReplayMemory
from camels_train import progress, seeding, sharing
from camels_train.config.fitting import FitSettings
from camels_train.data import Samples
from camels_train.data.targets import Target
from camels_train.distributed import ALONE
from camels_train.errors import Diverged, UserError
from camels_train.learner import mixing
from camels_train.learner.held_out import SHARE
from camels_train.learner.ledger import Entries
from camels_train.learner.network import AllEmbedded, Embedded, Network

_ROWS_AT_ONCE = 4096
_FEWEST_ROWS_TO_ADAPT = 64
_FEWEST_ROWS_TO_SHARE = 512  # fewer take less time than sending the sums


class Learning(NamedTuple):
    samples: Samples  # as the encoder holds them
    weights: Tensor
    held_out: Tensor | None  # None leaves it to their embeddings
    fading: float  # of the earlier rows


class Correcting(NamedTuple):
    samples: Samples  # with their new labels
    old: Tensor
    entries: Entries


class _Rows(NamedTuple):
    hidden: Samples  # as the trunk gives them
    z: AllEmbedded

    @property
    def y(self) -> Tensor:
        return self.hidden.y


@dataclass(frozen=True)
class Stage:
    network: Network  # which it changes
    before: Target
    target: Target  # with the stage's new classes
    settings: FitSettings
    image_cache: int
    number: int  # from 1

    def run(
        self, new: Learning | None, fixes: Correcting | None, test: Samples | None
    ) -> tuple[dict[str, Any], Tensor | None]:
        """Gives the scores for the stage's record, and which of the new rows were held out."""
        network = self.network
        others = {"test": self._through_trunk(test) if test else None}
        others["stored"] = self._stored(network.checks)
        scored = {name: self._embedded(rows) for name, rows in others.items() if rows}

        def on_old_classes() -> dict[str, Any]:
            # Stored rows are held-out ones, which the whole solution has learned.
            return {n: self._score_as_before(r, n == "stored") for n, r in scored.items()}

        before, ahead, on_held_out, moves = on_old_classes(), None, None, False
        held_out = None
        if new is not None:
            own = self._embedded(self._through_trunk(new.samples))
            ahead = self._score_as_before(own)
            network.prepare_for(own.z.blocks(), self.number)
            held_out = self._held_out(own.z) if new.held_out is None else new.held_out
        if fixes is not None:
            self._correct(fixes)
            if stored := self._stored(network.checks):
                scored["stored"] = self._embedded(stored)
        if new is not None and held_out is not None:
            if moves := self._should_move(held_out):
                own = self._move_encoder(own, held_out)
                scored = {name: self._embedded(rows.hidden) for name, rows in scored.items()}
            self._teach_heads(own, new, held_out)
            if network.adapter:
                self._mix(own, held_out, scored.get("stored"), moves)
                self._remember(new.samples, held_out)
            if network.head.is_tuned:
                on_held_out = self._score(self.target, own, held_out, trial=True)
        elif fixes is not None:
            network.solve()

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
        tested = scored.get("test")
        is_tested = torch.ones(len(tested.y) if tested else 0, dtype=torch.bool)
        scores = {
            "ahead": ahead,
            "held_out": on_held_out,
            "test": tested and self._score(self.target, tested, is_tested),
            "earlier": earlier[0] if earlier else None,
            "regularization": network.head.regularization,
            "encoder_moved": moves,
            "adapted_share": network.mixture[1] / sum(network.mixture) if network.adapter else None,
        }
        if names := network.coder.part_names():
            scores["part_weights"] = dict(zip(names, network.head.part_weights, strict=True))
        return scores, held_out

    def _generator(self, purpose: str) -> torch.Generator:
        return seeding.generator(self.settings.seed, purpose, self.number)

    def _through_trunk(self, samples: Samples) -> Samples:
        return self.network.through_trunk(samples, self.image_cache)

    def _stored(self, memory: ReplayMemory | None) -> Samples | None:
        return self._through_trunk(Samples(*memory.contents()[:2])) if memory else None

    def _embedded(self, hidden: Samples) -> _Rows:
        z = self.network.embed(hidden)
        is_finite = torch.cat([self.network.coder.is_in_range(each.frozen) for each in z.batches()])
        if z.adapted is not None:
            is_finite &= z.adapted.isfinite().all(dim=1)
        if not is_finite.all():
            row = int(is_finite.int().argmin()) + 1
            raise UserError(f"Sample {row} is too far from the range that the model takes.")
        return _Rows(hidden, z)

    def _score_as_before(self, rows: _Rows, trial: bool = False) -> dict[str, Any] | None:
        """On the classes or the tags that the stage before had."""
        return self._score(self.before, rows, self.before.covers(rows.y) & (self.number > 1), trial)

    def _held_out(self, z: AllEmbedded) -> Tensor:
        if self.network.encoder.are_embeddings:
            return torch.cat([self.network.head.is_held_out(each.frozen) for each in z.batches()])
        return torch.rand(len(z.frozen), generator=self._generator("held out")) < SHARE

    @torch.no_grad()
    def _score(
        self, target: Target, rows: _Rows, mask: Tensor, trial: bool = False
    ) -> dict[str, Any] | None:
        if not (count := int(mask.sum())):
            return None
        target = self.network.tuned(target)

        def tally(some: Tensor) -> tuple[float, float]:
            return target.tally(self.network.mixed(rows.z.rows(some), trial), rows.y[some])

        tallies = sharing.each(tally, mask.nonzero()[:, 0].split(_ROWS_AT_ONCE), at_once=8)
        total, most = map(sum, zip(*tallies, strict=True))
        return {"rows": count, "score": total / most if most else 1.0}  # no tag, and none given

    def _should_move(self, held_out: Tensor) -> bool:
        is_enough = int((~held_out).sum()) >= _FEWEST_ROWS_TO_ADAPT and len(self.target.names) > 1
        return self.network.adapter is not None and self.settings.epochs > 0 and is_enough

    def _move_encoder(self, own: _Rows, held_out: Tensor) -> _Rows:
        adapter, settings = self.network.adapter, self.settings
        assert adapter is not None
        adapter.epochs, adapter.lambda_anchor = settings.epochs, settings.lambda_anchor
        adapter.lr = settings.lr or None
        stored = self._stored(adapter.memory)
        try:
            adapted = adapter.adapt(
                own.hidden.held if own.hidden.read is None else own.hidden,
                own.y,
                (stored.held if stored.read is None else stored, stored.y) if stored else None,
                before=own.z.adapted,
                held_out=held_out,
                generator=self._generator("adapting"),
                on_step=partial(progress.report, "adapting"),
            )
        except FloatingPointError:
            raise Diverged(
                "The encoder diverged, so nothing was learned. Give a lower --lr."
            ) from None
        return _Rows(own.hidden, AllEmbedded(own.z.frozen, adapted))

    def _correct(self, fixes: Correcting) -> None:
        network, samples = self.network, fixes.samples
        z = self._embedded(self._through_trunk(samples)).z
        for head, own in _with_heads(network, z):
            for rows in torch.arange(len(own)).split(_ROWS_AT_ONCE):
                steps, held_out, weights = fixes.entries.subset(rows.numpy())
                head.relabel(
                    network.coder.as_learned(own[rows], steps),
                    fixes.old[rows],
                    samples.y[rows],
                    weights=torch.from_numpy(weights),
                    held_out=torch.from_numpy(held_out),
                )
        if network.adapter:
            key = partial(_without_padding, padding=network.encoder.padding)
            new = {key(x): int(y) for s in samples.chunks() for x, y in zip(s.x, s.y, strict=True)}
            network.relabel_stored(
                lambda x, y: torch.tensor(list(map(new.get, map(key, x), y.tolist())))
            )

    def _teach_heads(self, own: _Rows, new: Learning, held_out: Tensor) -> None:
        network = self.network
        ranks = sharing.ranks() if len(own.y) >= _FEWEST_ROWS_TO_SHARE else ALONE
        share = torch.arange(len(own.y)).tensor_split(ranks.size)[ranks.rank]
        for head, z in _with_heads(network, own.z):
            head.drifts = self.settings.half_life > 0
            if new.fading < 1:
                head.fade(new.fading)
            with head.across_ranks() if ranks.size > 1 else contextlib.nullcontext():
                for rows in filter(len, share.split(_ROWS_AT_ONCE)):
                    coded, weights = network.coder.for_head(z[rows]), new.weights[rows]
                    head.update(coded, own.y[rows], weights=weights, held_out=held_out[rows])
                    progress.report("fitting the head", int(rows[-1] - share[0]) + 1, len(share))
        network.solve()

    def _mix(self, own: _Rows, held_out: Tensor, checks: _Rows | None, moved: bool) -> None:
        """The stage's own held-out rows count for no more than its share of the stages."""
        rows = held_out.nonzero()[:, 0]
        z, y = own.z.rows(rows), own.y[rows]
        if checks:
            new_share = max(1 - len(self.before.names) / len(self.target.names), 1 / self.number)
            most = round(len(checks.y) * new_share / (1 - new_share))
            kept = torch.randperm(len(rows), generator=self._generator("checks"))[:most]
            old = checks.z.rows(torch.arange(len(checks.y)))
            frozen = torch.cat([old.frozen, z.frozen[kept]])
            z = Embedded(frozen, torch.cat([old.newest, z.newest[kept]]))
            y = torch.cat([checks.y, y[kept]])
        self.network.mixture = mixing.choose_mixture(self.network, z, y, moved)

    def _remember(self, samples: Samples, held_out: Tensor) -> None:
        adapter, checks = self.network.adapter, self.network.checks
        assert adapter is not None
        assert checks is not None
        if not held_out.all():
            for part in samples.where(~held_out).chunks():
                adapter.remember(part.x, part.y, self.number)
        if held_out.any():
            for part in samples.where(held_out).chunks():
                checks.add(part.x, part.y, torch.zeros(len(part), 1), self.number)


def _with_heads(network: Network, z: AllEmbedded) -> list[tuple[RidgeHead, Samples | Tensor]]:
    """Each head, with the embeddings that it takes."""
    if network.adapter is None or z.adapted is None:
        return [(network.head, z.frozen)]
    return [(network.head, z.frozen), (network.adapter.head, z.adapted)]


def _without_padding(held: Tensor, padding: int | None) -> bytes:
    return (held if padding is None else held[held != padding]).numpy().tobytes()
