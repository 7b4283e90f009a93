"""Continual learning by the CAMELS method: losses on fused kernels, a memory and a loop helper."""

from camels_ext import (
    adapting,
    backends,
    head,
    losses,
    margin,
    memory,
    recipes,
    rehearsal,
    replay,
    transfer,
)

__all__ = [
    "adapting",
    "backends",
    "head",
    "losses",
    "margin",
    "memory",
    "recipes",
    "rehearsal",
    "replay",
    "transfer",
]
