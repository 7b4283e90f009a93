"""Continual learning by the CAMELS method: losses on fused kernels, a memory and a loop helper."""

from camels_ext import backends, losses, memory, rehearsal, transfer

__all__ = ["backends", "losses", "memory", "rehearsal", "transfer"]
