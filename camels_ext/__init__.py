"""Continual learning by the CAMELS method: its losses on fused kernels, and a replay memory."""

from camels_ext import backends, losses, memory

__all__ = ["backends", "losses", "memory"]
