"""Letting the encoder's last stage learn, while anchors hold its embeddings near where they were.

The frozen head stays beside the adapted one. Stored rows that neither has seen decide how the two
are mixed, and leave the frozen one alone unless a mixture is clearly better.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.losses import anchor_loss
from camels_ext.memory import ReplayMemory
from camels_train import progress, seeding
from camels_train.config.fitting import FitSettings
from camels_train.data import Samples
from camels_train.errors import Diverged
from camels_train.learner import embedding
from camels_train.learner.network import Network
from camels_train.learner.pretrained.base import PADDING

FEWEST_ROWS = 64  # of a stage that moves the encoder
_BATCH, _REPLAY_BATCH, _WARM_UP_STEPS = 64, 64, 3
_NEW_ROWS_ANCHOR = 1 / 4  # of the stored rows' weight
_RELATIVE_RATE, _CLASSIFIER_RATE = 0.04, 1e-3
_LOGIT_SCALE, _WARM_START_PENALTY = 10.0, 1e-3
_CHECK_SHARE, _FEWEST_CHECKS = 1 / 4, 30
_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


class Memories:
    """Rows to replay, and held-out rows that are only ever scored."""

    def __init__(self, settings: FitSettings, is_text: bool) -> None:
        self.replay, self.check = (
            ReplayMemory(
                capacity,
                balance="class-task",
                padding=PADDING if is_text else None,
                seed=seeding.derive_seed(settings.seed, "memory", capacity),
            )
            for capacity in (settings.buffer, round(_CHECK_SHARE * settings.buffer))
        )

    def add(self, samples: Samples, held_out: Tensor, stage: int) -> None:
        for memory, mask in [(self.replay, ~held_out), (self.check, held_out)]:
            for part in samples.where(mask).chunks() if mask.any() else ():
                # References are taken anew when a stage begins, so none is stored.
                memory.add(part.x, part.y, torch.zeros(len(part), 1), stage)

    def state_dict(self) -> dict[str, Any]:
        return {name: memory.state_dict(copy=False) for name, memory in vars(self).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, memory in vars(self).items():
            memory.load_state_dict(state[name])


def contents(memory: ReplayMemory) -> Samples | None:
    return Samples(*memory.contents()[:2]) if len(memory) else None


@dataclass(frozen=True)
class _Rows:
    hidden: Samples  # as the trunk gives them
    references: Tensor


class _Classifier(torch.nn.Module):
    """Serves for one stage. It starts as a least-squares fit, so the first steps wreck nothing."""

    def __init__(self, z: Tensor, y: Tensor) -> None:
        super().__init__()
        sizes = y.bincount()
        z, shares = F.normalize(z).double(), (1 / sizes[y] / (sizes > 0).sum()).double()[:, None]
        centre = (shares * z).sum(dim=0)
        weighted = (shares * (z - centre)).T
        spread = weighted @ (z - centre) + _WARM_START_PENALTY * torch.eye(z.shape[1])
        weight = _LOGIT_SCALE * torch.linalg.solve(spread, weighted @ F.one_hot(y).double())
        self.weight = torch.nn.Parameter(weight.float())
        self.bias = torch.nn.Parameter(torch.where(sizes > 0, 0.0, -1e4))
        self.centre: Tensor
        self.register_buffer("centre", centre.float())

    def forward(self, z: Tensor) -> Tensor:
        return (F.normalize(z) - self.centre) @ self.weight + self.bias


def _joined(inputs: list[Tensor]) -> Tensor:
    """Rows of tokens may differ in length."""
    width = max(x.shape[-1] for x in inputs)
    return torch.cat(
        [
            F.pad(x, (0, width - x.shape[-1]), value=PADDING) if x.shape[-1] < width else x
            for x in inputs
        ]
    )


def _train(network: Network, groups: list[_Rows], settings: FitSettings, stage: int) -> None:
    """``groups`` are the stage's own rows, and then any stored ones."""
    assert network.adapted is not None
    device, weights = network.encoder.device, list(network.trained.values())
    classifier = _Classifier(
        torch.cat([group.references for group in groups]),
        torch.cat([group.hidden.y for group in groups]),
    ).to(device)
    matrices = [weight for weight in weights if weight.ndim > 1]
    size = math.sqrt(
        sum(float(w.square().sum()) for w in matrices) / sum(w.numel() for w in matrices)
    )
    optimizer = torch.optim.Adam(
        [
            {"params": weights, "lr": settings.lr or _RELATIVE_RATE * size},
            {"params": classifier.parameters(), "lr": _CLASSIFIER_RATE},
        ],
        fused=True,
    )
    generator, count = seeding.generator(settings.seed, "adapting", stage), len(groups[0].hidden)
    orders = (torch.randperm(count, generator=generator) for _ in range(settings.epochs))
    batches = [batch for order in orders for batch in order.tensor_split(math.ceil(count / _BATCH))]
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: (
            min((step + 1) / _WARM_UP_STEPS, 1) * math.cos(math.pi / 2 * step / len(batches)) ** 2
        ),
    )
    anchors = _NEW_ROWS_ANCHOR * settings.lambda_anchor, settings.lambda_anchor
    for weight in weights:
        weight.requires_grad_()
    for step, batch in enumerate(batches, start=1):
        drawn = (
            torch.randperm(len(g.hidden), generator=generator)[:_REPLAY_BATCH] for g in groups[1:]
        )
        rows = [batch, *drawn]
        taken = [group.hidden.take(some) for group, some in zip(groups, rows, strict=True)]
        z = network.adapted(_joined([part.x.to(device) for part in taken])).split(
            list(map(len, rows))
        )
        loss = torch.zeros((), device=device)
        for group, some, own, anchor in zip(groups, rows, z, anchors, strict=False):
            references = group.references[some].to(device)
            loss = loss + F.cross_entropy(classifier(own), group.hidden.y[some].to(device))
            loss = loss + anchor * anchor_loss(own, references)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.report("adapting", step, len(batches))
    optimizer.zero_grad()
    for weight in weights:
        weight.requires_grad_(False)


def adapt(
    network: Network,
    hidden: Samples,
    before: Tensor,
    held_out: Tensor,
    stored: Samples | None,
    settings: FitSettings,
    stage: int,
) -> Tensor:
    """Trains the tail and carries its head. Gives the new embeddings of ``hidden``.

    ``before`` are their embeddings as they are now. ``hidden`` and ``stored`` come from the trunk.
    """
    tail, head = network.adapted, network.adapted_head
    assert tail is not None
    assert head is not None

    def embed(samples: Samples) -> Tensor:
        return embedding.in_batches(network.encoder, lambda x: [tail(x)], samples, "embedding")[0]

    old = [_Rows(stored, embed(stored))] if stored else []
    _train(network, [_Rows(hidden.where(~held_out), before[~held_out]), *old], settings, stage)
    after = torch.cat([embed(hidden), *(embed(group.hidden) for group in old)])
    if not after.isfinite().all():
        raise Diverged("The encoder diverged, so nothing was learned. Give a lower --lr.")
    if stage > 1:  # before that, the head holds nothing to carry
        head.carry(torch.cat([before, *(group.references for group in old)]), after)
    return after[: len(hidden)]


@torch.no_grad()
def choose_mixture(
    network: Network, embeddings: list[Tensor], y: Tensor, moved: bool
) -> list[float]:
    """On held-out rows: the weights with the least cross-entropy, if they beat the frozen head.

    Unless the encoder has moved, the present weights stay until others clearly beat them, so that
    chance seldom changes the answers.
    """
    assert network.adapted_head is not None
    frozen = network.head(embeddings[0], trial=True)
    adapted = network.adapted_head(embeddings[1], trial=True)
    is_learned = frozen[torch.arange(len(y)), y].isfinite()
    if is_learned.sum() < _FEWEST_CHECKS:
        return [1.0, 0.0] if moved else network.mixture
    frozen, adapted = (logits[is_learned].nan_to_num(neginf=-1e4) for logits in (frozen, adapted))
    y = y[is_learned]

    def losses(mixture: list[float]) -> Tensor:
        return F.cross_entropy(mixture[0] * frozen + mixture[1] * adapted, y, reduction="none")

    def clearly_beats(mixture: list[float], rival: list[float]) -> bool:
        gains = losses(rival) - losses(mixture)
        return bool(gains.mean() > gains.std() / math.sqrt(len(gains)))

    sharpnesses = torch.logspace(-0.3, 0.15, 10).tolist()
    alone, *mixed = (
        min(
            ([(1 - share) * s, share * s] for s in sharpnesses),
            key=lambda m: float(losses(m).mean()),
        )
        for share in _SHARES
    )
    best = min(mixed, key=lambda mixture: float(losses(mixture).mean()))
    logits = best[0] * frozen + best[1] * adapted
    is_as_accurate = (logits.argmax(dim=1) == y).sum() >= (frozen.argmax(dim=1) == y).sum()
    chosen = best if clearly_beats(best, alone) and is_as_accurate else [1.0, 0.0]
    return chosen if moved or clearly_beats(chosen, network.mixture) else network.mixture
