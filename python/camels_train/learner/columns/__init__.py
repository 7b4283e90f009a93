"""The coding of a table's columns, which follows all rows so far and keeps none of them."""

from camels_train.learner.columns.coder import ColumnCoder

__all__ = ["ColumnCoder"]
