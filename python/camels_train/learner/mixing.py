"""How much the adapted head counts beside the frozen one.

Rows that neither head has seen decide. The frozen head answers alone unless a mixture is clearly
better on them.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_train.learner.network import Embedded, Network

_FEWEST_ROWS = 30
_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


@torch.no_grad()
def choose_mixture(network: Network, z: Embedded, y: Tensor, moved: bool) -> list[float]:
    """The two heads' weights with the least cross-entropy, if they beat the frozen head.

    Unless the encoder has moved, the present weights stay until others clearly beat them, so that
    chance seldom changes the answers.
    """
    assert network.adapter is not None
    frozen = network.head(z.frozen, trial=True)
    adapted = network.adapter.head(z.adapted, trial=True)
    is_learned = frozen[torch.arange(len(y)), y].isfinite()
    if is_learned.sum() < _FEWEST_ROWS:
        return [1.0, 0.0] if moved else network.mixture
    frozen, adapted = (logits[is_learned].nan_to_num(neginf=-1e4) for logits in (frozen, adapted))
    y = y[is_learned]

    def losses(mixture: list[float]) -> Tensor:
        return F.cross_entropy(mixture[0] * frozen + mixture[1] * adapted, y, reduction="none")

    def best_of(mixtures: list[list[float]]) -> list[float]:
        return min(mixtures, key=lambda mixture: float(losses(mixture).mean()))

    def clearly_beats(mixture: list[float], rival: list[float]) -> bool:
        gains = losses(rival) - losses(mixture)
        return bool(gains.mean() > gains.std() / math.sqrt(len(gains)))

    sharpnesses = torch.logspace(-0.3, 0.15, 10).tolist()
    alone, *mixed = (
        best_of([[(1 - share) * s, share * s] for s in sharpnesses]) for share in _SHARES
    )
    best = best_of(mixed)
    logits = best[0] * frozen + best[1] * adapted
    is_as_accurate = (logits.argmax(dim=1) == y).sum() >= (frozen.argmax(dim=1) == y).sum()
    chosen = best if clearly_beats(best, alone) and is_as_accurate else [1.0, 0.0]
    return chosen if moved or clearly_beats(chosen, network.mixture) else network.mixture
