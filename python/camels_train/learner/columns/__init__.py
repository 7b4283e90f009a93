"""The coding of a table's columns, which follows all rows so far and keeps none of them."""

from camels_train.learner.columns.coder import ColumnCoder
from camels_train.learner.columns.joined import JoinedCoder

__all__ = ["ColumnCoder", "JoinedCoder"]
