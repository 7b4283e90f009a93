"""Sizes beyond which users' data or flags are refused, before any work where that is possible."""

import os
import zipfile
from pathlib import Path

from camels_train.errors import UserError

# Of what is read whole.
CSV_BYTES = 2**31
CELLS = 2**30
ARRAY_BYTES = 2**35
# Of what is read in pieces. Each row still takes a little memory.
ROWS = 100_000_000
STREAMED_BYTES = 2**40
COLUMN_BYTES = 2**31  # since a table's columns are in memory one at a time
IN_STAGES = "Split it, and give one part after the other."
IMAGES = 10_000_000
PIXELS = 80_000_000
CLASSES = 10_000
TAG_CELLS = 2**31  # a stage's rows times the model's tags
MEDIA_COLUMNS = 16
TASKS = 1_000
SEEDS = 1_000
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def check(source: object, amount: int, limit: int, unit: str, advice: str = "") -> None:
    if amount > limit:
        raise UserError(
            f"{source} has {amount:,} {unit}, and the limit is {limit:,}. {advice}".strip()
        )


def check_flag(flag: str, value: int, limit: int) -> None:
    if value > limit:
        raise UserError(f"{flag} is {value:,}, and the limit is {limit:,}.")


def unpacked_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
