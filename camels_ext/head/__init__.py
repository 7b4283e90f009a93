"""A head that is solved in closed form from running sums, and so does not forget."""

from camels_ext.head._ridge import RidgeHead

__all__ = ["RidgeHead"]
