"""Loading a data set into tensors."""

from pathlib import Path

from camels_train.config import Config
from camels_train.data import named
from camels_train.data.dataset import Dataset, Samples
from camels_train.errors import UserError

__all__ = ["Dataset", "Samples", "load_dataset"]


def load_dataset(config: Config) -> Dataset:
    if config.data not in named.NAMES:
        raise UserError(f"--data must be one of {', '.join(named.NAMES)}, got {config.data!r}.")
    dataset = named.load(config.data, Path(config.data_dir).expanduser())
    return dataset.with_validation(config.validation) if config.validation else dataset
