"""The commands' peak memory and time on ten times the rows, and what a second process gains.

The head is small, so that two million rows take minutes. Its own memory does not depend on them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib import format as npy
from pyarrow import Table, parquet

from real_work.data import IMAGE_SIZE, RESNET

_BLOCK, _CLASSES, _WIDTH = 50_000, 20, 384
_SMALL_HEAD = "--random-features", "256"


def _frames(rows: int, seed: int) -> Iterator[pd.DataFrame]:
    """Twelve numbers, two categories, a date and a label."""
    random = np.random.default_rng(seed)
    for _ in range(rows // _BLOCK):
        frame = pd.DataFrame(x := random.normal(size=(_BLOCK, 12)).round(4)).add_prefix("x")
        yield frame.assign(
            shop=np.char.add("shop ", random.integers(30, size=_BLOCK).astype(str)),
            way=random.choice(["web", "app", "desk"], _BLOCK),
            day=np.datetime64("2024-01-01") + random.integers(700, size=_BLOCK),
            label=np.char.add("class ", x[:, :5].argmax(axis=1).astype(str)),
        )


def write_csv(stem: Path, rows: int, seed: int, root: Path) -> Path:
    with (path := stem.with_suffix(".csv")).open("w") as file:
        for number, frame in enumerate(_frames(rows, seed)):
            frame.to_csv(file, index=False, header=number == 0)
    return path


def write_parquet(stem: Path, rows: int, seed: int, root: Path) -> Path:
    stem.mkdir()
    for number, frame in enumerate(_frames(rows, seed)):
        parquet.write_table(Table.from_pandas(frame), stem / f"train-{number:05}.parquet")
    return stem


def write_embeddings(stem: Path, rows: int, seed: int, root: Path) -> Path:
    random, centres = np.random.default_rng(seed), np.eye(_CLASSES, _WIDTH, dtype=np.float32)
    y = random.integers(_CLASSES, size=rows)
    with zipfile.ZipFile(path := stem.with_suffix(".npz"), "w") as archive:
        with archive.open("y.npy", "w") as file:
            np.save(file, y)
        with archive.open("x.npy", "w", force_zip64=True) as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, _WIDTH)}
            npy.write_array_header_1_0(file, header)
            for own in np.split(y, rows // _BLOCK):
                x = 3 * centres[own] + random.standard_normal((_BLOCK, _WIDTH), np.float32)
                file.write((x / np.linalg.norm(x, axis=1, keepdims=True)).tobytes())
    return path


def write_texts(stem: Path, rows: int, seed: int, root: Path) -> Path:
    """CLINC150's queries, each with a number so that all differ."""
    pairs = json.loads((root / "clinc150" / "data_full.json").read_bytes())["train"]
    frame = pd.DataFrame(pairs, columns=["text", "label"]).sample(
        rows, replace=True, random_state=seed
    )
    frame["text"] += [f" {n}" for n in range(rows)]
    frame.to_csv(path := stem.with_suffix(".csv"), index=False)
    return path


def write_images(stem: Path, rows: int, seed: int, root: Path) -> Path:
    for folder in (root / "cifar100" / "train").iterdir():
        (stem / folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[seed::2][: rows // 100]:
            (stem / folder.name / path.name).write_bytes(path.read_bytes())
    return stem


KINDS: dict[str, tuple[Callable[[Path, int, int, Path], Path], int, tuple[object, ...]]] = {
    "csv": (write_csv, 200_000, ()),
    "parquet": (write_parquet, 200_000, ()),
    "embeddings": (write_embeddings, 200_000, ()),
    "texts": (write_texts, 10_000, ()),
    "images": (write_images, 2_500, ("--backbone", RESNET, "--image-size", IMAGE_SIZE)),
}


def run(*arguments: object, ranks: int = 1) -> tuple[float, float]:
    """The seconds and the peak resident megabytes of a command, on one thread for each rank."""
    launcher = f"-m torch.distributed.run --standalone --nproc-per-node {ranks}".split()
    command = [*(launcher if ranks > 1 else ()), "-m", "camels_train", *map(str, arguments)]
    # A process inherits its parent's peak, so a small one stands between.
    measuring = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", measuring, sys.executable, *command],
        env=os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - started, int(done.stdout) / 1000


def measure(kind: str, root: Path, commands: list[str]) -> None:
    write, fewest, flags = KINDS[kind]
    for rows in (fewest, 10 * fewest):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            data, model = write(folder / "first", rows, 0, root), folder / "run"
            for command in commands:
                arguments: tuple[object, ...] = (data,)
                if command == "fit":
                    arguments = "--data", data, *_SMALL_HEAD, *flags
                elif command == "learn":
                    arguments = "--data", write(folder / "later", rows, 1, root)
                elif command == "predict":
                    arguments = data, "--out", folder / "answers.csv"
                seconds, megabytes = run(command, model, *arguments)
                print(
                    f"{kind}, {rows:,}, {command}: {seconds:.0f} s, {megabytes:.0f} MB", flush=True
                )


def compare_ranks(root: Path) -> None:
    """With the default head."""
    with tempfile.TemporaryDirectory() as name:
        many = write_texts(Path(name, "many"), 40_000, 0, root)
        for data in (root / "banking77" / "train.csv", many):
            arguments = "fit", Path(name, "run"), "--data", data, "--overwrite"
            one, two = (run(*arguments, ranks=ranks)[0] for ranks in (1, 2))
            print(f"{data.name}: {one:.1f} s, and {two:.1f} s on two: {one / two:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--only", nargs="*", default=[*KINDS, "ranks"])
    parser.add_argument("--commands", nargs="*", default=["fit", "evaluate", "predict", "learn"])
    given = parser.parse_args()
    for kind in given.only:
        if kind == "ranks":
            compare_ranks(given.data_dir)
        else:
            measure(kind, given.data_dir, given.commands)


if __name__ == "__main__":
    main()
