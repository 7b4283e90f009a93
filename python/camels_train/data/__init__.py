"""Reading data: the named sets, users' own files, and their tensors and data frames.

The readers of tables and of images are imported on use, so that other data needs neither library.
"""

import contextlib
import functools
import stat
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from camels_train.config.settings import NAMED_DATA, DataSettings
from camels_train.data import arrays, folders, formats, labels, layouts, named, tensors, weights
from camels_train.data.dataset import Dataset
from camels_train.data.inputs import InputFormat, rows_of
from camels_train.data.objects import InMemory
from camels_train.data.samples import Samples
from camels_train.data.source import Part, Prior, Query, Source
from camels_train.data.splitting import to_dataset
from camels_train.errors import UserError

__all__ = [
    "Dataset",
    "InMemory",
    "InputFormat",
    "Prior",
    "Query",
    "Samples",
    "load_dataset",
    "load_query",
    "load_source",
]


@contextlib.contextmanager
def _naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Could not read {error.filename or path} ({error.strerror}).") from error


def _splits(data: Any, settings: DataSettings) -> layouts.Splits | None:
    """Of a path or an object that is read as a table. None for a folder of images."""
    if isinstance(data, Path) and data.is_dir():
        return layouts.of_folder(data, settings.label_column)
    return layouts.of_object(data)


def _read_tables(splits: layouts.Splits, test: Any, settings: DataSettings, prior: Prior) -> Source:
    from camels_train.data import table

    tests = None if test is None else _splits(test, settings)
    if test is not None and tests is None:
        raise UserError(f"--test-data must have the form of --data, and {test} has only images.")
    return table.read(splits, tests, settings, prior)


def _has_a_class(folder: Path, prior: Prior) -> bool:
    inner = (each for own in (folder, *folders.splits(folder).values()) for each in own.glob("*/"))
    return any(each.name in prior.classes for each in inner)


def _read(settings: DataSettings, prior: Prior) -> Source:
    path = Path(settings.data).expanduser()
    test = Path(settings.test_data).expanduser() if settings.test_data else None
    with _naming_the_file(path):
        if test is not None:
            test.stat()
        if path.is_file() and path.suffix.lower() in formats.ARRAYS:
            return arrays.read(path, test, settings, prior)
        if path.is_dir() or (path.is_file() and path.suffix.lower() not in formats.IMAGES):
            try:
                if splits := _splits(path, settings):
                    return _read_tables(splits, test, settings, prior)
            except labels.NoLabels:  # of a metadata file, which the folders may make up for
                if not (prior.inputs and prior.inputs.takes_images and _has_a_class(path, prior)):
                    raise
            if settings.target == "regression":
                raise UserError(f"--target regression needs a table or arrays, not {path}.")
            from camels_train.data import images

            return images.read(path, test, settings, prior)
        fault = "is none of those" if path.exists() else "does not exist"
    names = "" if prior.for_fit or prior.inputs else f"one of {', '.join(NAMED_DATA)}, "
    raise UserError(f"--data must be {names}{formats.ALL}, and {path} {fault}.")


def _is_read_as_a_table(data: Any) -> bool:
    return formats.is_table(data) or formats.holds_frames(data)


def _read_from_memory(given: InMemory, settings: DataSettings, prior: Prior) -> Source:
    if formats.holds_images(given.data) and (prior.for_fit or prior.inputs):
        from camels_train.data import images

        return images.read_lists(given.data, given.test, settings, prior)
    if not _is_read_as_a_table(given.data):
        return tensors.read(given.data, given.test, settings, prior, given.for_own_model)
    if given.test is not None and not _is_read_as_a_table(given.test):
        raise UserError("test must have the form of data: a data frame too.")
    test = Path(settings.test_data).expanduser() if settings.test_data else given.test
    with _naming_the_file(Path(settings.test_data)):
        return _read_tables(layouts.of_object(given.data), test, settings, prior)


def _as_source(name: str, dataset: Dataset, inputs: InputFormat) -> Source:
    def part(samples: Samples) -> Part:
        x = inputs.convert(samples.x.numpy(), name)
        y = labels.Labels(dataset.class_names, samples.y.numpy(), lambda _: name)
        return Part(name, lambda _: functools.partial(rows_of, x), y)

    parts = part(dataset.train), part(dataset.test)
    return Source(lambda _: (inputs, []), *parts, settings_read=dataset.settings_read)


_load_named = functools.lru_cache(maxsize=1)(named.load)  # the runs of one table share their data


def load_source(settings: DataSettings, prior: Prior, given: InMemory | None = None) -> Source:
    """A user's data as it is, with no rows held out."""
    if given is None and settings.data in NAMED_DATA and not Path(settings.data).exists():
        raise UserError(
            f"{settings.data} is a data set of `camels train`. Give a file or a folder."
        )
    if given is None:
        return _read(settings, prior)
    source = _read_from_memory(given.readable(prior.inputs), settings, prior)
    part = replace(source.train, y=given.labels or source.train.y)
    if given.texts:
        part = replace(part, texts=given.texts)
    if given.weights is not None:
        part = replace(part, weights=weights.checked(given.weights, "The weights", part.count))
    return replace(source, train=part)


def load_dataset(
    settings: DataSettings,
    prior: Prior | None = None,
    stages: int = 1,
    given: InMemory | None = None,
) -> Dataset:
    """``stages`` is how many to cut from data in time order."""
    prior = prior or Prior()
    if settings.target == "tags" or settings.tag_separator:
        raise UserError("Tags are learned by `camels fit`, and not by `camels train`.")
    if settings.target == "regression" and settings.data in NAMED_DATA:
        raise UserError(f"--target regression needs a table or arrays, not {settings.data}.")
    if given is not None:
        source = _read_from_memory(given, settings, prior)
    elif settings.data in NAMED_DATA:
        dataset = _load_named(settings.data, Path(settings.data_dir).expanduser().resolve())
        if prior.inputs is None or not prior.classes:
            return dataset.with_validation(settings.validation)
        source = _as_source(settings.data, dataset, prior.inputs)
    else:
        source = _read(settings, prior)
    return to_dataset(source, settings, prior, stages)


def load_query(
    data: Any,
    settings: DataSettings,
    inputs: InputFormat,
    classes: Sequence[str],
    split: str = "test",
) -> Query:
    """``data`` is a path, a list of images or a table. Of several splits, ``split`` is read."""
    if isinstance(data, list):
        from camels_train.data import images

        return images.query_of(data, inputs)
    with _naming_the_file(data):
        suffix = ""
        if isinstance(data, Path) and not stat.S_ISDIR(data.stat().st_mode):
            suffix = data.suffix.lower()
        if suffix in formats.ARRAYS:
            return arrays.read_query(data, settings, inputs, classes, split)
        if suffix in formats.IMAGES or not (splits := _splits(data, settings)):
            from camels_train.data import images

            return images.read_query(data, inputs, classes, settings.target == "tags")
        from camels_train.data import table

        return table.read_query(splits.preferring(split), settings, inputs, classes)
