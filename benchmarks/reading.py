"""Reading users' files: a CSV beside pandas.read_csv, and images on one core and on all."""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from camels_train.config.settings import FLAGS, DataSettings
from camels_train.data import images, limits, load_dataset
from camels_train.data.table import files
from camels_train.data.table.layout import Expected

_RANDOM = np.random.default_rng(0)


def _numbers(rows: int, digits: int | None = 5) -> pd.DataFrame:
    values = _RANDOM.normal(size=(rows, 50))
    return pd.DataFrame(values.round(digits) if digits else values).add_prefix("f")


def _pixels(rows: int) -> pd.DataFrame:
    values = _RANDOM.integers(256, size=(rows, 784)) * (_RANDOM.random((rows, 784)) < 0.2)
    return pd.DataFrame(values).add_prefix("p")


def _mixed(rows: int) -> pd.DataFrame:
    frame = _numbers(rows, 2).iloc[:, :8].mask(_RANDOM.random((rows, 8)) < 0.02)
    frame["when"] = pd.to_datetime(_RANDOM.integers(15 * 10**8, 16 * 10**8, rows), unit="s")
    for size in (2, 5, 40, 200):
        frame[f"of {size}"] = _RANDOM.choice([f"café number {n}" for n in range(size)], rows)
    frame["paid"] = _RANDOM.random(rows) < 0.5
    return frame


def _prose(rows: int) -> pd.DataFrame:
    words = _RANDOM.choice(
        ["the", "parcel", "came", "late,", "but", "whole", "and", "dry"], (rows, 30)
    )
    return _numbers(rows).iloc[:, :3].assign(review=[" ".join(row) for row in words.tolist()])


# Each table's maker, and the options that both write and read it.
_TABLES: dict[str, tuple[Callable[[int], pd.DataFrame], dict[str, str]]] = {
    "50 numbers": (_numbers, {}),
    "50 numbers of 17 digits": (lambda rows: _numbers(rows, None), {}),
    "50 numbers, decimal commas": (_numbers, {"sep": ";", "decimal": ","}),
    "784 pixels": (_pixels, {}),
    "numbers with gaps, categories, dates": (_mixed, {}),
    "quoted free text": (_prose, {}),
    "free text with line breaks": (
        lambda rows: _prose(rows).replace("dry ", "dry\n", regex=True),
        {},
    ),
}


def _write(path: Path, name: str, megabytes: int) -> None:
    make, options = _TABLES[name]
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 10**6:
            frame = make(5000).assign(label=_RANDOM.integers(10, size=5000))
            frame.to_csv(file, index=False, header=file.tell() == 0, **options)


def _memory(entry: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{entry}:\s*(\d+)", status)[0]) / 1024


def _settings(path: Path) -> DataSettings:
    defaults = {name: flag.default for name, flag in FLAGS.items()}
    return DataSettings.pick(defaults | {"data": str(path)})


def _read(path: Path) -> Any:
    """As far as pandas goes: from the file to a frame."""
    return files.read(path, Expected(_settings(path), None))


def _load(path: Path) -> Any:
    """On to checked, split and standardised tensors."""
    return load_dataset(_settings(path))


def _cost(read: Callable[..., Any], path: Path, options: dict[str, str]) -> tuple[float, float]:
    """Seconds, and the MiB by which the process's peak exceeds its size at the start."""
    assert images  # imported already, so that imports are not timed
    before, started = _memory("VmRSS"), time.perf_counter()
    read(path, **options)
    return time.perf_counter() - started, _memory("VmHWM") - before


def _in_a_new_process(*arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_cost, *arguments).result()


def time_tables(folder: Path, names: list[str], megabytes: int, repeats: int) -> None:
    print(f"| {megabytes} MB | pandas | read | ready to train |")
    for name in names:
        _write(path := folder / "table.csv", name, megabytes)
        readers: list[Any] = [(pd.read_csv, path, _TABLES[name][1]), (_read, path, {})]
        readers.append((_load, path, {}))
        runs = [[_in_a_new_process(*reader) for reader in readers] for _ in range(repeats)]
        theirs, *ours = np.median(runs, axis=0)
        ratios = ("{:.2f}x, {:.2f}x".format(*own / theirs) for own in ours)
        print(f"| {name} | {theirs[0]:.2f} s, {theirs[1]:.0f} MiB | {' | '.join(ratios)} |")


def time_images(folder: Path, repeats: int) -> None:
    cores = limits.THREADS
    print(f"| JPEG files | one core, s | {cores} cores, s | ratio |")
    for side, count in [(32, 20_000), (256, 2000), (1024, 200)]:
        for number in range(count):
            path = folder / str(side) / str(number % 2) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            coarse = _RANDOM.integers(256, size=(side // 8, side // 8, 3), dtype=np.uint8)
            Image.fromarray(coarse).resize((side, side)).save(path)
        times = []
        for limits.THREADS in (1, cores):
            runs = [_cost(_load, folder / str(side), {})[0] for _ in range(repeats)]
            times.append(statistics.median(runs))
        one, every = times
        print(f"| {count:,} of {side} px | {one:.2f} | {every:.2f} | {one / every:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=[*_TABLES, "images"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if chosen := [name for name in _TABLES if given.only in (None, name)]:
            time_tables(Path(scratch), chosen, given.megabytes, given.repeats)
        if given.only in (None, "images"):
            time_images(Path(scratch), given.repeats)
