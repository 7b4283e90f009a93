"""Reading data: the named sets, users' own files, and their tensors."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from camels_train.config.settings import NAMED_DATA, DataSettings
from camels_train.data import arrays, image_folder, labels, named, table
from camels_train.data.dataset import Dataset
from camels_train.data.inputs import InputFormat
from camels_train.data.samples import Samples
from camels_train.data.source import Part, Query, Source, to_dataset
from camels_train.errors import UserError

__all__ = ["Dataset", "InputFormat", "Query", "Samples", "load_dataset", "load_query"]

_TABLES, _ARRAYS = {".csv", ".tsv", ".txt"}, {".npz", ".npy"}


@contextlib.contextmanager
def _naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Could not read {error.filename or path} ({error.strerror}).") from error


def _read(settings: DataSettings, inputs: InputFormat | None) -> Source:
    path = Path(settings.data).expanduser()
    with _naming_the_file(path):
        if path.is_dir():
            return image_folder.read(path, settings, inputs)
        if path.is_file() and path.suffix.lower() in _TABLES:
            return table.read(path, settings, inputs)
        if path.is_file() and path.suffix.lower() in _ARRAYS:
            return arrays.read(path, inputs)
        fault = "is none of those" if path.exists() else "does not exist"
    raise UserError(
        f"--data must be one of {', '.join(NAMED_DATA)}, a folder of images, an .npz or a .csv, "
        f"and {path} {fault}."
    )


def _as_source(name: str, dataset: Dataset, inputs: InputFormat) -> Source:
    def part(samples: Samples) -> Part:
        names = [dataset.class_names[label] for label in samples.y.tolist()]
        return Part(inputs.convert(samples.x.numpy(), name), labels.Labels(names, lambda _: name))

    return Source(name, inputs, part(dataset.train), part(dataset.test), [], dataset.settings_read)


_load_named = functools.lru_cache(maxsize=1)(named.load)  # the runs of one table share their data


def load_dataset(
    settings: DataSettings, inputs: InputFormat | None = None, known_classes: Sequence[str] = ()
) -> Dataset:
    """``inputs`` and ``known_classes`` are those of the model that will go on to learn the data."""
    if settings.data in NAMED_DATA:
        dataset = _load_named(settings.data, Path(settings.data_dir).expanduser().resolve())
        if inputs is not None:
            dataset = to_dataset(_as_source(settings.data, dataset, inputs), known_classes)
    else:
        dataset = to_dataset(_read(settings, inputs), known_classes)
    return dataset.with_validation(settings.validation)


def load_query(
    path: Path, settings: DataSettings, inputs: InputFormat, classes: Sequence[str]
) -> Query:
    with _naming_the_file(path):
        path.stat()
        if path.is_dir() or path.suffix.lower() in image_folder.SUFFIXES:
            return image_folder.read_query(path, inputs, classes)
        if path.suffix.lower() in _TABLES:
            return table.read_query(path, settings, inputs, classes)
        if path.suffix.lower() in _ARRAYS:
            return arrays.read_query(path, inputs)
    raise UserError(f"{path} must be an image, a folder of images, an .npz, an .npy or a .csv.")
