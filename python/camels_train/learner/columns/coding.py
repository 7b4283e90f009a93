"""From raw rows to the head's inputs. An exported model holds the same module."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from camels_train.data import InputFormat

Part = Literal["number", "direction", "empty", "category", "wave", "length"]
_MOST_UNFOLDED, _FOLDED = 512, 256  # of an embedding's entries for categories
_SHORTEST_ROW = 1e-30


class Slot(NamedTuple):
    """One of the head's inputs. It is (value - centre) * weight, or 0 if it has no value.

    | part      | value                                                                       |
    | number    | the cell, clipped to low and high. A date may count from another column.   |
    | direction | the cell, divided by the length of its row                                  |
    | empty     | 1 if the cell is empty, and else 0                                          |
    | category  | 1 if the cell is `category`, and else 0                                     |
    | wave      | cos(2π (cell / period - phase)), with the cell clipped to low and high      |
    | length    | the same for the logarithm of the row's length                              |
    """

    part: Part
    column: str
    category: str = ""
    period: float = 1.0
    phase: float = 0.0
    centre: float = 0.0
    weight: float = 1.0
    low: float = -math.inf
    high: float = math.inf

    @property
    def name(self) -> str:
        """What the head knows it by. A direction keeps its input when it becomes a number."""
        part = "number" if self.part == "direction" else self.part
        return repr((part, self.column, self.category, self.period, self.phase))


def column_names(inputs: InputFormat) -> list[str]:
    return inputs.columns or [str(place) for place in range(inputs.shape[0])]


class Coding(nn.Module):
    """Takes rows in the raw form of ``inputs``, in which each category has a number."""

    def __init__(self, slots: Sequence[Slot], inputs: InputFormat) -> None:
        super().__init__()
        self.slots, self.inputs = list(slots), inputs
        places = {name: place for place, name in enumerate(column_names(inputs))}
        kinds = inputs.kinds or {}
        parts: dict[Part, list[int]] = {}
        for place, slot in enumerate(slots):
            parts.setdefault(slot.part, []).append(place)
        self._parts = {
            part: _Group(part, [slots[place] for place in own], places, kinds)
            for part, own in parts.items()
        }
        order = [place for own in parts.values() for place in own]
        self._order = None if order == sorted(order) else torch.tensor(order).argsort()

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.double()
        coded = torch.cat([group.code(rows) for group in self._parts.values()], dim=1)
        return coded if self._order is None else coded[:, self._order]

    def folding(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """Where categories are many, they share the entries of an embedding.

        Gives the places of the other slots and of the categories, and a matrix that folds those.
        """
        is_category = torch.tensor([slot.part == "category" for slot in self.slots])
        if is_category.sum() <= _MOST_UNFOLDED:
            return None
        names = [slot.name for slot in self.slots if slot.part == "category"]
        hashes = torch.tensor([zlib.crc32(name.encode()) for name in names])
        matrix = torch.zeros(len(names), _FOLDED)
        matrix[torch.arange(len(names)), hashes % _FOLDED] = 1.0 - 2 * (hashes // _FOLDED % 2)
        return (~is_category).nonzero()[:, 0], is_category.nonzero()[:, 0], matrix


class _Group:
    """The slots of one part, as tensors. ONNX would round plain numbers to float32."""

    def __init__(
        self, part: Part, slots: list[Slot], places: dict[str, int], kinds: dict[str, Any]
    ) -> None:
        self.part = part
        self.columns = torch.tensor([places[slot.column] for slot in slots])
        self.period, self.phase, self.centre, self.weight, self.low, self.high = (
            torch.tensor([getattr(slot, name) for slot in slots], dtype=torch.float64)
            for name in ("period", "phase", "centre", "weight", "low", "high")
        )
        starts = [kinds.get(slot.column, {}).get("since") for slot in slots]
        self.is_relative = torch.tensor([bool(start) for start in starts])
        self.starts = None
        if part in ("number", "empty") and any(starts):
            self.starts = torch.tensor([places[start] if start else 0 for start in starts])
        if part == "category":
            known = {
                (name, value): number
                for name, kind in kinds.items()
                for number, value in enumerate(kind.get("values", ()))
            }
            numbers = [known.get((slot.column, slot.category), math.nan) for slot in slots]
            self.numbers = torch.tensor(numbers, dtype=torch.float32)

    def code(self, rows: Tensor) -> Tensor:
        if self.part == "category":
            return (rows.float()[:, self.columns] == self.numbers) * self.weight.float()
        cells = rows[:, self.columns]
        if self.starts is not None:
            cells = torch.where(self.is_relative, cells - rows[:, self.starts], cells)
        if self.part == "empty":
            return ((cells.isnan().double() - self.centre) * self.weight).float()
        if self.part in ("direction", "length"):
            lengths = rows.square().sum(dim=1, keepdim=True).sqrt().clamp(min=_SHORTEST_ROW)
            cells = cells / lengths if self.part == "direction" else lengths.log()
        values = cells.clamp(self.low, self.high)
        if self.part in ("wave", "length"):
            turns = values / self.period - self.phase
            values = (2 * math.pi * (turns - turns.floor()).float()).cos().double()
        return torch.where(cells.isnan(), 0, ((values - self.centre) * self.weight).float())
