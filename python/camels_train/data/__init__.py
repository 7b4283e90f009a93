"""Loading a data set into tensors."""

import functools
from pathlib import Path

from camels_train.config import Config
from camels_train.data import image_folder, named
from camels_train.data.dataset import Dataset, Samples
from camels_train.errors import UserError

__all__ = ["Dataset", "Samples", "load_dataset"]


@functools.lru_cache(maxsize=1)  # the runs of one table share their data
def _load(name: str, directory: Path) -> Dataset:
    if name in named.NAMES:
        return named.load(name, directory)
    if Path(name).expanduser().is_dir():
        return image_folder.load(Path(name).expanduser())
    raise UserError(
        f"--data must be one of {', '.join(named.NAMES)} or a folder of images, got {name!r}."
    )


def load_dataset(config: Config) -> Dataset:
    dataset = _load(config.data, Path(config.data_dir).expanduser().resolve())
    return dataset.with_validation(config.validation) if config.validation else dataset
