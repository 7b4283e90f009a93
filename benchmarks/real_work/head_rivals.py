"""Our head, and what a user could fit on the same embeddings. Each gives a function to logits."""

import tempfile
from collections.abc import Callable, Sequence

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head import RidgeHead, _products
from camels_ext.head._grams import DenseGram, ThinGram
from camels_train.config.fitting import DEFAULT_BACKBONES
from real_work import shortcuts
from real_work.embedded import Rows

Model = Callable[[Rows], Tensor]
_RANPAC_FEATURES, _ROWS_AT_ONCE = 10_000, 2048


def ours(train: Rows, seed: int, stages: int, uses_cosines: bool = True) -> Model:
    """As `fit` and `learn` use it. The seed orders the classes."""
    head = RidgeHead(train.z.shape[1], seed=seed)
    head.load_state_dict(head.state_dict() | {"tuning.uses_cosines": torch.tensor(uses_cosines)})
    generator = torch.Generator().manual_seed(seed)
    for classes in torch.randperm(int(train.y.max()) + 1, generator=generator).tensor_split(stages):
        is_own = torch.isin(train.y, classes)
        head.update(train.z[is_own], train.y[is_own])
        head.solve()
    return lambda rows: head(rows.z)


def logistic(train: Rows, seed: int, strengths: Sequence[float], **options: str) -> list[Model]:
    def fitted(strength: float) -> Model:
        model = LogisticRegression(C=strength, max_iter=1000, **options)
        model.fit(F.normalize(train.z).numpy(), train.y.numpy())
        return lambda rows: torch.tensor(model.decision_function(F.normalize(rows.z).numpy()))

    return list(map(fitted, strengths))


def neighbours(train: Rows, seed: int, counts: Sequence[int]) -> list[Model]:
    def fitted(count: int) -> Model:
        model = KNeighborsClassifier(count, weights="distance")
        model.fit(F.normalize(train.z).numpy(), train.y.numpy())
        return lambda rows: torch.tensor(model.predict_proba(F.normalize(rows.z).numpy())).log()

    return list(map(fitted, counts))


def ranpac(train: Rows, seed: int, penalties: Sequence[float]) -> list[Model]:
    """Its frozen head: ridge regression on ramps of a random projection. It gets our kernels."""
    generator = torch.Generator().manual_seed(seed)
    projection = torch.randn(train.z.shape[1], _RANPAC_FEATURES, generator=generator).double()

    def features(z: Tensor) -> Tensor:
        return _products.product(F.normalize(z).double(), projection).relu_()

    targets = F.one_hot(train.y).double()
    gram: DenseGram | ThinGram
    if len(targets) < _RANPAC_FEATURES / 2:
        gram = ThinGram(features(train.z))
        cross = gram.rows.T @ targets
    else:
        gram = DenseGram(projection.new_zeros(_RANPAC_FEATURES, _RANPAC_FEATURES))
        cross = projection.new_zeros(_RANPAC_FEATURES, targets.shape[1])
        for z, y in zip(train.z.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True):
            own = features(z)
            _products.add_gram(gram.matrix, own, own.new_ones(len(own)))
            cross += own.T @ y
        gram.matrix.add_(gram.matrix.triu(1).T)

    def fitted(penalty: float) -> Model:
        factor = gram.factor(float(penalty))
        assert factor is not None
        weights = factor.solve(cross)
        return lambda rows: torch.cat([features(z) @ weights for z in rows.z.split(_ROWS_AT_ONCE)])

    return list(map(fitted, penalties))


def setfit(texts: list[str], y: Tensor, seed: int) -> Callable[[list[str]], Tensor]:
    """It trains the whole encoder, with the 20 pairs a text and the one epoch of its paper."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(DEFAULT_BACKBONES["text"], device="cpu")
    with tempfile.TemporaryDirectory() as folder, shortcuts.fast_linear_layers():
        arguments = TrainingArguments(
            folder, num_iterations=20, seed=seed, save_strategy="no", report_to="none"
        )
        rows = Dataset.from_dict({"text": texts, "label": y.tolist()})
        Trainer(model, arguments, train_dataset=rows).train()
    return lambda own: model.predict_proba(own).log()
