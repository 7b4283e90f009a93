"""The terms and the drift of a memory that holds tokens."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camels_ext import _tokens
from camels_ext._tokens import Embedded, Standard
from camels_ext.losses import anchor_loss, manifold_loss
from camels_ext.memory import ReplayMemory
from camels_ext.transfer import to_device

# A step replays about this many tokens by default, in no fewer and no more samples than these.
_REPLAYED_TOKENS, _FEWEST, _MOST = 128, 2, 32


class _Summary(NamedTuple):
    tokens: Standard
    rows: Standard
    mean_length: float


class TokenAnchor:
    """Compares today's tokens with the stored ones, both standardised by all that are stored."""

    def __init__(self, memory: ReplayMemory) -> None:
        self._memory = memory

    @property
    def is_in_use(self) -> bool:
        return len(self._memory) > 0 and "tokens" in self._memory.table.rows.columns

    def follow(self) -> None:
        """Call this when the memory has changed."""
        vars(self).pop("_summary", None)

    @functools.cached_property
    def _summary(self) -> _Summary:
        stored = self._memory.table.rows.slice(0, len(self._memory))
        tokens: Any = stored.columns["tokens"]
        with torch.inference_mode(False):
            return _Summary(
                _tokens.standard_of(tokens),
                _tokens.standard_of(stored.tensor("z_ref")),
                sum(len(sample["offsets"]) for sample in tokens) / len(tokens),
            )

    @property
    def standard(self) -> Standard:
        return self._summary.tokens

    @property
    def replay_batch(self) -> int:
        fitting = round(_REPLAYED_TOKENS / max(self._summary.mean_length, 1))
        return min(max(fitting, _FEWEST), _MOST)

    def terms(
        self, now: Embedded, stored: Mapping[str, Any], with_manifold: bool
    ) -> dict[str, Tensor]:
        """The anchor term, and the manifold term within each sample if it is asked for."""
        z, z_ref, mask = _tokens.pair(now, stored["tokens"])
        standard = self.standard.to(z.device)
        center, scale = standard
        terms = {"anchor": anchor_loss(z, z_ref, mask=mask, center=center, scale=scale)}
        if now.rows_are != "means":  # these are what is used, so they count as much as all tokens
            center, scale = self._summary.rows.to(z.device)
            rows_ref = to_device(stored["z_ref"], z.device)
            own = anchor_loss(now.rows, rows_ref, center=center, scale=scale)
            terms["anchor"] = terms["anchor"] + own
        if with_manifold:
            terms["manifold"] = manifold_loss(standard.apply(z), standard.apply(z_ref), mask=mask)
        return terms
