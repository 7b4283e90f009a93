"""Tasks that are handed in from Python: pairs of tensors, or Datasets."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from camels_train.config.settings import DataSettings
from camels_train.data import labels, parsers, tags
from camels_train.data.inputs import Array, InputFormat, as_array, check_numbers, is_large, rows_of
from camels_train.data.source import Part, Prior, Source
from camels_train.errors import UserError

_ROWS_TO_FIT = 256  # of a Dataset


def _is_pair(data: Any) -> bool:
    is_sequence = isinstance(data, tuple | list)
    return is_sequence and len(data) == 2 and isinstance(data[0], Tensor | np.ndarray)


class _Task:
    """A pair's inputs are held. A Dataset's are read on each use, so its transforms stay random."""

    def __init__(self, data: Any, name: str, parse: parsers.Parser) -> None:
        self.name = name
        self.held: Array | None = None
        self._dataset = data
        pair = data.tensors[:2] if type(data) is TensorDataset else data
        if _is_pair(pair):
            self.held, y = as_array(pair[0]), pair[1]
            count = len(np.atleast_1d(self.held))
        elif isinstance(data, DataLoader):
            raise UserError(f"{name} is a DataLoader. Give its .dataset, and batch_size=.")
        elif isinstance(data, IterableDataset | Tensor | np.ndarray | Sequence | dict) or not (
            hasattr(data, "__getitem__") and hasattr(data, "__len__")
        ):
            raise UserError(
                f"{name} must be a pair (x, y) of tensors or arrays, or a Dataset of such pairs "
                f"that has a length, and is a {type(data).__name__}."
            )
        else:
            count = len(data)
            # Copied, as a label can be a view that would keep its whole sample in memory.
            y = np.array([as_array(self._sample(row)[1]).tolist() for row in range(count)], object)
        if count == 0:
            raise UserError(f"{name} holds no samples.")
        self.count = count
        self.y = parse(y, f"{name}: y", count)

    def _sample(self, row: int) -> Sequence[Any]:
        sample = self._dataset[row]
        if not isinstance(sample, tuple | list) or len(sample) < 2:
            raise UserError(f"{self.name}[{row}] must be (x, y), and is a {type(sample).__name__}.")
        if not isinstance(sample[0], Tensor | np.ndarray):
            raise UserError(
                f"{self.name}[{row}] must have a tensor or an array as its x, and has a "
                f"{type(sample[0]).__name__}. An image needs a transform such as ToTensor()."
            )
        return sample

    def row(self, row: int) -> Array:
        """With a leading axis of one."""
        if self.held is not None:
            return np.atleast_1d(self.held)[row : row + 1]
        return as_array(self._sample(row)[0])[None]


def _tasks(data: Any, name: str, parse: parsers.Parser) -> tuple[list[_Task], bool]:
    """Also whether the data was a list of tasks, and not one set of samples."""
    if not isinstance(data, tuple | list) or _is_pair(data):
        return [_Task(data, name, parse)], False
    if not data:
        raise UserError(f"{name} holds no tasks.")
    return [_Task(task, f"{name}[{index}]", parse) for index, task in enumerate(data)], True


def _part(name: str, tasks: list[_Task], is_divided: bool) -> Part:
    starts = [0, *itertools.accumulate(task.count for task in tasks)]

    def locate(key: int) -> tuple[_Task, int]:
        index = bisect.bisect_right(starts, key) - 1
        return tasks[index], key - starts[index]

    def place(key: int) -> str:
        task, row = locate(key)
        return f"{task.name}: y[{row}]"

    def read(inputs: InputFormat, keys: Tensor) -> Tensor:
        found = map(locate, keys.tolist())
        return torch.cat([inputs.convert(t.row(row), f"{t.name}[{row}]: x") for t, row in found])

    y: labels.Labels | Array
    if classes := [task.y for task in tasks if isinstance(task.y, labels.Labels)]:
        known: list[str] = []
        each: list[Any] = []
        for own in classes:  # a later task may spell a class otherwise
            each += replace(own, names=labels.as_known(own.names, known)).of_each_sample()
            known = labels.known_after(own, known)
        if isinstance(classes[0], tags.TagLists):
            y = tags.of_lists(each, np.arange(len(each)), place)
        else:
            y = labels.of_names(each, place)
    else:
        y = np.concatenate([np.asarray(task.y) for task in tasks])
    numbers = np.repeat(np.arange(len(tasks)), [task.count for task in tasks])
    names = [str(index + 1) for index in range(len(tasks))]
    task_labels = labels.Labels(names, numbers, place) if is_divided else None
    held = [(task.held, f"{task.name}: x") for task in tasks if task.held is not None]
    if len(held) < len(tasks):
        return Part(
            name, lambda inputs: partial(read, inputs), y, task_labels, is_lazy=True, place=place
        )

    def reader(inputs: InputFormat) -> Callable[[Tensor], Tensor]:
        if len(held) == 1:
            return inputs.reader(*held[0])
        return partial(rows_of, torch.cat([inputs.convert(*each) for each in held]))

    return Part(name, reader, y, task_labels, place=place)


def read(data: Any, test: Any, settings: DataSettings, prior: Prior, for_own_model: bool) -> Source:
    parser = partial(parsers.for_target, settings.target, prior.are_classes)
    tasks, is_divided = _tasks(data, "data", parser(prior.classes))
    train = _part("data", tasks, is_divided)
    if prior.streams and len(tasks) == 1 and tasks[0].held is not None and is_large(tasks[0].held):
        train = replace(train, is_lazy=True)  # so that it is not copied whole
    inputs = prior.inputs
    if prior.for_fit and not for_own_model:
        first = tasks[0]
        some = range(0, first.count, first.count // _ROWS_TO_FIT + 1)
        x = np.concatenate([first.row(row) for row in some]) if first.held is None else first.held
        check_numbers(x, f"{first.name}: x")
        inputs = InputFormat.for_a_head(x)
    form = inputs or InputFormat.as_given(tasks[0].row(0), for_own_model)
    test_part = None
    if test is not None:
        known = labels.known_after(train.y, prior.classes)
        tests, is_test_divided = _tasks(test, "test", parser(known))
        if (len(tests), is_test_divided) != (len(tasks), is_divided):
            wanted = f"a list of {len(tasks)}, one for each task" if is_divided else "one set too"
            raise UserError(f"test must have the form of data: {wanted}.")
        test_part = _part("test", tests, is_divided)
    return Source(lambda _: (form, []), train, test_part, settings_read=("target", "time_order"))
