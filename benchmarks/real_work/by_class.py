"""The methods for work that brings new classes in each stage. Each gives its figures by name."""

import math
import tempfile
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor, nn
from torch.nn import functional as F

import camels_train
from camels_ext.head import RidgeHead
from camels_ext.rehearsal import Rehearsal
from camels_train.learner.inputs import Choice
from camels_train.learner.inputs.images import Images
from camels_train.learner.inputs.text import Text
from real_work.data import IMAGE_SIZE, RESNET, Rows, Work
from real_work.shortcuts import Remembering

Figures = dict[str, float]


def _percent(is_right: Tensor) -> float:
    return 100 * float(is_right.double().mean())


def calibration_error(confidence: Tensor, is_right: Tensor) -> float:
    """In points, over ten bins of equal size."""
    gaps = (confidence - is_right.float())[confidence.argsort()]
    return 100 * sum(abs(float(part.sum())) for part in gaps.chunk(10)) / len(gaps)


def _fit(work: Work, stages: Sequence[Tensor], later: dict[str, Any], **settings: Any) -> Any:
    with tempfile.TemporaryDirectory() as run:
        first, *rest = (tuple(work.train.where(mask)) for mask in stages)
        results = camels_train.fit(run, first, **work.settings, **settings)
        for stage in rest:
            results = camels_train.learn(run, stage, **later)
    return results.model


def _figures(work: Work, model: Any) -> Figures:
    def score() -> tuple[Tensor, Tensor]:
        labels, confidence, _ = model.predict(work.test.x)
        return confidence, torch.tensor(list(map(int, labels))) == work.test.y

    confidence, is_right = score()
    figures = {"score": _percent(is_right), "calibration": calibration_error(confidence, is_right)}
    if model.network.adapter is not None:
        model.network.mixture = [0.0, 1.0]
        figures["adapted alone"] = _percent(score()[1])
    return figures


def frozen(work: Work, seed: int) -> Figures:
    return _figures(work, _fit(work, work.in_stages(seed), {}, seed=seed))


def frozen_at_once(work: Work, seed: int) -> Figures:
    return _figures(work, _fit(work, [work.train.y >= 0], {}, seed=seed))


def adapted(work: Work, seed: int, **settings: Any) -> Figures:
    """Also scores a head that gets the same rows as the adapted one, and is never carried."""
    with mock.patch.object(RidgeHead, "update", autospec=True, side_effect=RidgeHead.update) as spy:
        model = _fit(work, work.in_stages(seed), {}, seed=seed, adapt=True, **settings)
    figures = _figures(work, model)
    uncarried = RidgeHead(model.network.head.in_features, seed=seed ^ 1)
    for call in spy.call_args_list[1::2]:  # each stage updates the frozen head, and then this
        uncarried.update(*call.args[1:], **call.kwargs)
    uncarried.solve()
    model.network.adapter.head = uncarried
    return figures | {"not carried": _figures(work, model)["score"]}


def adapted_at_once(work: Work, seed: int, **settings: Any) -> Figures:
    return _figures(work, _fit(work, [work.train.y >= 0], {}, seed=seed, adapt=True, **settings))


def first_stage_only(work: Work, seed: int) -> Figures:
    """Once the encoder stands still, the later stages may as well come together."""
    first = work.in_stages(seed)[0]
    return _figures(work, _fit(work, [first, ~first], {"epochs": 0}, seed=seed, adapt=True))


@torch.no_grad()
def _hidden(work: Work) -> tuple[Rows, Rows, nn.Module]:
    """The inputs as far as they are frozen, and the rest of a pretrained encoder."""
    parts = work.train, work.test
    tail: nn.Module = nn.Identity()
    if work.train.x.ndim == 2:
        centre, spread = work.train.x.mean(axis=0), work.train.x.std(axis=0)
        found = [torch.tensor((part.x - centre) / spread).float() for part in parts]
    elif work.train.x.ndim == 1:
        encoder = Text.create(Choice(""))
        found = [
            torch.cat([*map(Remembering(encoder, "text"), encoder.tokenize(list(p.x)).split(32))])
            for p in parts
        ]
    else:
        images = Images.create(Choice(RESNET, IMAGE_SIZE))
        trunk, tail = images.split(trained := images.last_stage())
        found = [
            torch.cat([*map(Remembering(trunk, "trunk"), torch.tensor(p.x).split(128))])
            for p in parts
        ]
        for weight in map(images.get_parameter, trained):
            weight.requires_grad_()
    return Rows(found[0], work.train.y), Rows(found[1], work.test.y), tail


@torch.no_grad()
def _embedded(work: Work) -> list[Rows]:
    *parts, tail = _hidden(work)
    return [Rows(torch.cat([*map(tail, x.split(256))]), y) for x, y in parts]


def lda(work: Work, seed: int, shrinkage: float) -> Figures:
    """On the frozen embeddings. Like the ridge head, it does not depend on the stages."""
    train, test = (Rows(F.normalize(x) if x.shape[1] > 16 else x, y) for x, y in _embedded(work))
    model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage).fit(*train)
    return {"score": 100 * model.score(*test)}


def boosting(work: Work, seed: int, **settings: Any) -> Figures:
    model = HistGradientBoostingClassifier(random_state=seed, **settings).fit(*work.train)
    return {"score": 100 * model.score(*work.test)}


def derpp(work: Work, seed: int, lr: float, alpha: float, margin: float, share: float) -> Figures:
    """It trains what --adapt trains, or else an MLP. It stores ``share`` of all rows."""
    train, test, encoder = _hidden(work)
    torch.manual_seed(seed)
    is_mlp = isinstance(encoder, nn.Identity)
    if is_mlp:
        scale = 1 / float(train.x.square().mean().sqrt())
        train, test = (Rows(scale * x, y) for x, y in (train, test))
        encoder = nn.Sequential(
            nn.Linear(train.x.shape[1], 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()
        )
    head = nn.Linear(512, int(train.y.max()) + 1)
    rehearsal = Rehearsal(
        encoder,
        F.cross_entropy,
        round(share * len(train.y)),
        method="derpp",
        head=head,
        lambda_logits=alpha,
        margin=margin,
        replay_batch=128 if is_mlp else 32,
    )
    weights = [weight for weight in encoder.parameters() if weight.requires_grad]
    for mask in work.in_stages(seed):
        x, y = train.x[mask], train.y[mask]
        groups: list[dict[str, Any]] = [
            {"params": weights},
            {"params": head.parameters(), "lr": lr if is_mlp else 1e-2},
        ]
        optimizer = torch.optim.Adam(groups, lr=lr, fused=True)
        epochs = 10 if is_mlp else 3
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, epochs * math.ceil(len(y) / 64)
        )
        for _ in range(epochs):
            for rows in torch.randperm(len(y)).split(64):
                optimizer.zero_grad()
                rehearsal.observe(x[rows], y[rows]).backward()
                optimizer.step()
                schedule.step()
        rehearsal.end_task([(x, y)])
    with torch.no_grad():
        logits = torch.cat([head(encoder(x)) for x in test.x.split(256)])
    return {"score": _percent(logits.argmax(dim=1) == test.y)}
