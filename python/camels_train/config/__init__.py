"""The settings of a run: their groups, their defaults, and how they are stored."""
