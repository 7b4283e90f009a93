"""Keeping transformers' progress bars out of the output, except while it downloads."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from transformers.utils import logging


@contextlib.contextmanager
def quiet_if_local(name: str | Path) -> Iterator[None]:
    is_silenced = Path(name).is_absolute() and logging.is_progress_bar_enabled()
    if is_silenced:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if is_silenced:
            logging.enable_progress_bar()
