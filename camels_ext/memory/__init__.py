"""A bounded replay memory of (x, y, z_ref, task)."""

from camels_ext.memory._buffer import ReplayBatch, ReplayMemory

__all__ = ["ReplayBatch", "ReplayMemory"]
