"""What is kept of a table's rows in order to choose its scales, and rows made up from that."""

from collections import Counter
from dataclasses import dataclass, field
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
        names, numbers, categories = column_names(inputs), {}, {}
        for place, name in enumerate(names):
            kind, cells = (inputs.kinds or {}).get(name, {}), x[:, place].astype(np.float64)
            if "values" in kind:
                counts = Counter(self.categories.get(name, {}))
                sizes = np.bincount(cells[~np.isnan(cells)].astype(int)).tolist()
                counts.update(dict(zip(kind["values"], sizes, strict=False)))
                categories[name] = {value: counts[value] for value in kind["values"]}
                continue
            if start := kind.get("since"):
                cells -= x[:, names.index(start)]
            numbers[name] = self.numbers.get(name, Histogram.empty()).plus(cells)
        log_lengths = self.log_lengths
        if not inputs.columns:
            squares = np.einsum("ij,ij->i", x, x, dtype=np.float64)
            log_lengths = log_lengths.plus(np.log(squares[squares > 0]) / 2)
        return Summary(self.rows + len(x), numbers, categories, log_lengths)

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
                sizes = [self.categories[name].get(value, 0) for value in kinds[name]["values"]]
                numbers = np.searchsorted(np.cumsum(sizes), draws)
                x[:, place] = np.where(numbers < len(sizes), numbers, np.nan)
            elif name in self.numbers and (histogram := self.numbers[name]).rows:
                values = histogram.quantiles(shares[name])
                x[:, place] = np.where(draws < histogram.rows, values, np.nan)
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
