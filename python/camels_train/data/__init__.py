"""Reading data: the named sets, users' own files, and their tensors and data frames.

The readers of tables and of images are imported on use, so that other data needs neither library.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from camels_train.config.settings import NAMED_DATA, DataSettings
from camels_train.data import arrays, formats, labels, named, tensors, weights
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


def _read(settings: DataSettings, prior: Prior) -> Source:
    path = Path(settings.data).expanduser()
    test = Path(settings.test_data).expanduser() if settings.test_data else None
    with _naming_the_file(path):
        if test is not None:
            test.stat()
        if path.is_dir():
            from camels_train.data import images

            return images.read(path, test, settings, prior)
        if path.is_file() and formats.table_format(path):
            from camels_train.data import table

            return table.read(path, test, settings, prior)
        if path.is_file() and path.suffix.lower() in formats.ARRAYS:
            return arrays.read(path, test, settings, prior)
        fault = "is none of those" if path.exists() else "does not exist"
    names = "" if prior.for_fit or prior.inputs else f"one of {', '.join(NAMED_DATA)}, "
    raise UserError(f"--data must be {names}{formats.ALL}, and {path} {fault}.")


def _read_from_memory(given: InMemory, settings: DataSettings, prior: Prior) -> Source:
    if formats.holds_images(given.data) and (prior.for_fit or prior.inputs):
        from camels_train.data import images

        return images.read_lists(given.data, given.test, settings, prior)
    if not formats.holds_frames(given.data):
        return tensors.read(given.data, given.test, settings, prior, given.for_own_model)
    from camels_train.data import table

    if given.test is not None and not formats.holds_frames(given.test):
        raise UserError("test must have the form of data: a data frame too.")
    test = Path(settings.test_data).expanduser() if settings.test_data else given.test
    with _naming_the_file(Path(settings.test_data)):
        return table.read(given.data, test, settings, prior)


def _as_source(name: str, dataset: Dataset, inputs: InputFormat) -> Source:
    def part(samples: Samples) -> Part:
        x = inputs.convert(samples.x.numpy(), name)
        y = labels.Labels(dataset.class_names, samples.y.numpy(), lambda _: name)
        return Part(name, lambda _: functools.partial(rows_of, x), y)

    parts = part(dataset.train), part(dataset.test)
    return Source(lambda _: (inputs, []), *parts, settings_read=dataset.settings_read)


_load_named = functools.lru_cache(maxsize=1)(named.load)  # the runs of one table share their data


def _check_target(settings: DataSettings, given: InMemory | None) -> None:
    is_folder = given is None and Path(settings.data).expanduser().is_dir()
    if settings.target == "regression" and (is_folder or settings.data in NAMED_DATA):
        raise UserError(f"--target regression needs a table or arrays, not {settings.data}.")


def load_source(settings: DataSettings, prior: Prior, given: InMemory | None = None) -> Source:
    """A user's data as it is, with no rows held out."""
    _check_target(settings, given)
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
    _check_target(settings, given)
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
    """``data`` is a path, a list of images or a data frame. ``split`` is preferred in an .npz."""
    if isinstance(data, list):
        from camels_train.data import images

        return images.query_of(data, inputs)
    with _naming_the_file(data):
        if isinstance(data, Path):
            data.stat()
            if data.is_dir() or data.suffix.lower() in formats.IMAGES:
                from camels_train.data import images

                return images.read_query(data, inputs, classes)
            if data.suffix.lower() in formats.ARRAYS:
                return arrays.read_query(data, settings, inputs, classes, split)
            if not formats.table_format(data):
                raise UserError(f"{data} must be an image, an .npy, {formats.ALL}.")
        from camels_train.data import table

        return table.read_query(data, settings, inputs, classes)
