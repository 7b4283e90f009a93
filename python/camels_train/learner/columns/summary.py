"""What is kept of a table's rows in order to choose its scales, and rows made up from that."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from camels_train.data import InputFormat
from camels_train.data.inputs import Array
from camels_train.learner.columns.coding import column_names
from camels_train.learner.histogram import Histogram


@dataclass(frozen=True)
class Summary:
    """Rows that a column's histogram or counts lack were empty there."""

    rows: int = 0
    numbers: dict[str, Histogram] = field(default_factory=dict)
    categories: dict[str, dict[str, int]] = field(default_factory=dict)
    log_lengths: Histogram = field(default_factory=Histogram.empty)  # of an array's rows

    def plus(self, x: Array, inputs: InputFormat) -> "Summary":
        """``x`` has raw rows."""
        return self._changed(x, inputs, 1, Histogram.plus)

    def minus(self, x: Array, inputs: InputFormat) -> "Summary":
        return self._changed(x, inputs, -1, Histogram.minus)

    def _changed(
        self,
        x: Array,
        inputs: InputFormat,
        sign: int,
        change: Callable[[Histogram, Array], Histogram],
    ) -> "Summary":
        names, numbers, categories = column_names(inputs), {}, {}
        for place, name in enumerate(names):
            kind, cells = (inputs.kinds or {}).get(name, {}), x[:, place].astype(np.float64)
            if "values" in kind:
                counts = Counter(self.categories.get(name, {}))
                sizes = (sign * np.bincount(cells[~np.isnan(cells)].astype(int))).tolist()
                counts.update(dict(zip(kind["values"], sizes, strict=False)))
                categories[name] = {value: max(counts[value], 0) for value in kind["values"]}
                continue
            if start := kind.get("since"):
                cells -= x[:, names.index(start)]
            numbers[name] = change(self.numbers.get(name, Histogram.empty()), cells)
        log_lengths = self.log_lengths
        if not inputs.columns:
            squares = np.einsum("ij,ij->i", x, x, dtype=np.float64)
            log_lengths = change(log_lengths, np.log(squares[squares > 0]) / 2)
        return Summary(self.rows + sign * len(x), numbers, categories, log_lengths)

    def joined(self, other: "Summary", inputs: InputFormat) -> "Summary":
        none = np.empty((0, inputs.shape[0]))
        first, second = self.plus(none, inputs), other.plus(none, inputs)  # with every column
        numbers = {name: own.joined(second.numbers[name]) for name, own in first.numbers.items()}
        categories = {
            name: {value: count + second.categories[name][value] for value, count in own.items()}
            for name, own in first.categories.items()
        }
        log_lengths = first.log_lengths.joined(second.log_lengths)
        return Summary(first.rows + second.rows, numbers, categories, log_lengths)

    def as_for(self, own: InputFormat, other: InputFormat) -> "Summary":
        """With the dates counted from the columns that ``other`` counts them from."""
        kinds = other.kinds or {}
        dates = [n for n, k in (own.kinds or {}).items() if k.get("since") != kinds[n].get("since")]
        if not dates:
            return self
        identity = torch.eye(len(self.numbers), dtype=torch.float64)
        rows = self.made_up(self.rows, own, identity).numpy()
        cells = dict(zip(column_names(own), rows.T, strict=True))
        numbers = dict(self.numbers)
        for name in dates:
            start = kinds[name]["since"]
            numbers[name] = Histogram.empty().plus(
                cells[name] - (cells.get(start, np.nan) if start else 0)
            )
        return replace(self, numbers=numbers)

    def made_up(self, count: int, inputs: InputFormat, correlations: Tensor) -> Tensor:
        """Raw rows whose columns are spread as these were. Those of `numbers` are correlated."""
        generator = np.random.default_rng(0)
        spreads, axes = torch.linalg.eigh(correlations)
        mixing = (axes * spreads.clamp(min=0).sqrt()).T
        normal = torch.from_numpy(generator.normal(size=(count, len(mixing)))) @ mixing
        shares = dict(zip(self.numbers, torch.special.ndtr(normal).numpy().T, strict=True))

        names, kinds = column_names(inputs), inputs.kinds or {}
        x = np.full((count, len(names)), np.nan)
        for place, name in enumerate(names):
            draws = generator.random(count) * self.rows
            if name in self.categories:
                values = kinds[name].get("values", ())  # it may have turned to numbers
                sizes = [self.categories[name].get(value, 0) for value in values]
                numbers = np.searchsorted(np.cumsum(sizes), draws)
                x[:, place] = np.where(numbers < len(sizes), numbers, np.nan)
            elif name in self.numbers and (histogram := self.numbers[name]).rows:
                cells = histogram.quantiles(shares[name])
                x[:, place] = np.where(draws < histogram.rows, cells, np.nan)
        for name, kind in kinds.items():
            if start := kind.get("since"):
                x[:, names.index(name)] += x[:, names.index(start)]
        return torch.from_numpy(x)

    def stored(self) -> dict[str, Any]:
        histograms = [self.log_lengths, *self.numbers.values()]
        return {
            "rows": self.rows,
            "categories": self.categories,
            "numbers": list(self.numbers),
            "sizes": [len(each.bins) for each in histograms],
            "bins": torch.from_numpy(np.concatenate([each.bins for each in histograms])),
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        log_lengths, *rest = (Histogram(b.numpy()) for b in stored["bins"].split(stored["sizes"]))
        numbers = dict(zip(stored["numbers"], rest, strict=True))
        return cls(stored["rows"], numbers, stored["categories"], log_lengths)
