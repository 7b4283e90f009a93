"""Finding the inputs and targets in the data that users bring."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from camels_ext.memory._rows import Columns, Samples, is_sample_part

_BATCH_SIZE = 128
_LABEL_KEYS = ("labels", "label")
_LABEL_COLUMNS = {"x.labels", "y"}


def _collate(rows: list[Any]) -> Any:
    """torch's, except that it does not transpose a dict's lists of numbers, such as ids."""
    if not isinstance(rows[0], Mapping) or not any(map(_is_numbers, rows[0].values())):
        return default_collate(rows)
    batch = {}
    for key, first in rows[0].items():
        column = [row[key] for row in rows]
        if not _is_numbers(first):
            batch[key] = default_collate(column)
        else:
            batch[key] = torch.tensor(column) if len(set(map(len, column))) == 1 else column
    return batch


def _is_numbers(part: Any) -> bool:
    return isinstance(part, list) and all(isinstance(item, int | float) for item in part)


def batches_of(data: Any) -> Iterable[Any]:
    if isinstance(data, Tensor | Mapping):
        raise TypeError(
            "data must be a Dataset or an iterable of batches, such as [(x, y)]. Put a single "
            "batch in a list."
        )
    if isinstance(data, list | tuple) and all(isinstance(item, str) for item in data):
        starts = range(0, len(data), _BATCH_SIZE)  # a text is never a batch
        return [list(data[start : start + _BATCH_SIZE]) for start in starts]
    is_indexed = hasattr(data, "__getitem__") and not isinstance(data, list | tuple | DataLoader)
    if is_indexed or isinstance(data, IterableDataset):
        # With a generator of its own, the loader leaves torch's global one as it was.
        return DataLoader(
            data, batch_size=_BATCH_SIZE, collate_fn=_collate, generator=torch.Generator()
        )
    if isinstance(data, tuple) and len(data) == 2 and all(isinstance(t, Tensor) for t in data):
        raise TypeError("data must be a Dataset or an iterable of batches: pass [(x, y)]")
    batches: Iterable[Any] = data
    return batches


def unpack(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, str):
        raise TypeError("data must give batches, and it gave a single text: put texts in a list")
    if isinstance(batch, list | tuple):
        if all(isinstance(item, str) for item in batch):
            return batch, None
        return batch[0], batch[1] if len(batch) > 1 else None
    label = isinstance(batch, Mapping) and next((k for k in _LABEL_KEYS if k in batch), None)
    if not label:
        return batch, None
    return {key: part for key, part in batch.items() if key != label}, batch[label]


def conformed(samples: Samples, like: Samples) -> Samples:
    """Gives the samples the columns of ``like``, if the two are forms of the same kind of batch.

    A model that computes its own loss needs the labels among its inputs, and any other loss as
    targets. And Trainer drops the token types where a model has no use for them.
    """
    own, wanted = ({n for n in each.columns if is_sample_part(n)} for each in (samples, like))
    if own == wanted:
        return samples
    spare: Columns = {}
    if own & _LABEL_COLUMNS and wanted & _LABEL_COLUMNS:
        spare |= dict.fromkeys(_LABEL_COLUMNS, samples.columns[min(own & _LABEL_COLUMNS)])
    if isinstance(ids := samples.columns.get("x.input_ids"), Tensor):
        spare["x.token_type_ids"] = torch.zeros_like(ids)
    if not own ^ wanted <= spare.keys():
        return samples
    columns = samples.columns | {name: spare[name] for name in sorted(wanted - own)}
    return like.replace({name: part for name, part in columns.items() if name not in own - wanted})
