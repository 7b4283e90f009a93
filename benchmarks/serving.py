"""`camels serve` on Banking77: requests a second and latency, with and without changes going on.

The server is a process of its own on loopback. Each client sends a request once its last one has
been answered.
"""

import argparse
import contextlib
import itertools
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pandas as pd

import camels_train
from camels_train.config.serving import TOKEN_VARIABLE

_TOKEN = secrets.token_urlsafe()
_FITTED_ROWS = 3000
_LOADS = [(1, 1), (8, 1), (2, 64)]  # clients, and texts in a request

Body = dict[str, Any]


@contextlib.contextmanager
def serving(run: Path) -> Iterator[str]:
    """Gives the server's URL."""
    command = [sys.executable, "-m", "camels_train", "serve", str(run), "--port", "0"]
    environment = os.environ | {TOKEN_VARIABLE: _TOKEN}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            for line in server.stderr:
                if url := re.search(r"http://[\d.:]+", line):
                    yield url[0]
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("The server did not start.")
        finally:
            server.terminate()


def connect(url: str) -> httpx.Client:
    headers = {"Authorization": f"Bearer {_TOKEN}"}
    return httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)


def seconds(client: httpx.Client, route: str, body: Body) -> float:
    started = time.perf_counter()
    client.post(route, json=body).raise_for_status()
    return time.perf_counter() - started


def under_load(
    url: str, senders: list[tuple[str, Iterator[Body]]], duration: float
) -> tuple[list[list[float]], float]:
    """Each sender is a route with its bodies. Gives the latencies of each, and the time taken."""
    is_over = threading.Event()

    def send(client: httpx.Client, route: str, bodies: Iterator[Body]) -> list[float]:
        latencies = []
        with client:
            while not is_over.is_set():
                latencies.append(seconds(client, route, next(bodies)))
        return latencies

    clients = [connect(url) for _ in senders]
    with ThreadPoolExecutor(len(senders)) as pool:
        started = time.perf_counter()
        jobs = [pool.submit(send, own, *each) for own, each in zip(clients, senders, strict=True)]
        try:
            time.sleep(duration)
        finally:
            is_over.set()
        return [job.result() for job in jobs], time.perf_counter() - started


def batches(texts: list[str], size: int, seed: int) -> Iterator[Body]:
    random = np.random.default_rng(seed)
    while True:
        yield {"inputs": [texts[row] for row in random.integers(len(texts), size=size)]}


def show(name: str, latencies: list[float], elapsed: float | None = None) -> None:
    rate = "" if elapsed is None else f"{len(latencies) / elapsed:.1f}"
    times = " | ".join(f"{1000 * each:.0f}" for each in np.percentile(latencies, [50, 99]))
    print(f"| {name} | {rate} | {times} |", flush=True)


def measure_predictions(
    url: str, texts: list[str], new_rows: Iterator[Body], duration: float
) -> None:
    for (clients, size), is_learning in itertools.product(_LOADS, [False, True]):
        senders = [("/predict", batches(texts, size, seed)) for seed in range(clients)]
        if is_learning:
            senders.append(("/learn", new_rows))
        latencies, elapsed = under_load(url, senders, duration)
        name = f"predict, clients: {clients}, texts: {size}"
        if is_learning:
            name += f", beside {len(latencies[-1]) / elapsed:.1f} changes a second"
        show(name, list(itertools.chain(*latencies[:clients])), elapsed)


def measure_changes(url: str, new_rows: Iterator[Body], repeats: int) -> None:
    """One at a time, on a server that is otherwise idle."""
    learning, answering, undoing, forgetting = [], [], [], []
    rows = list(itertools.islice(new_rows, repeats))
    with connect(url) as client:
        for row in rows:
            learning.append(seconds(client, "/learn", row))
            answering.append(learning[-1] + seconds(client, "/predict", {"inputs": row["inputs"]}))
        for row in rows:
            forgetting.append(seconds(client, "/forget", row))
        for row in rows:
            seconds(client, "/learn", row)
            undoing.append(seconds(client, "/undo", {}))
    show("learn one row", learning)
    show("learn one row, and predict with it", answering)
    show("forget one row", forgetting)
    show("undo", undoing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with banking77/train.csv and test.csv")
    parser.add_argument("--seconds", type=float, default=10, help="for each load")
    parser.add_argument("--repeats", type=int, default=10, help="of each change")
    arguments = parser.parse_args()
    train, test = (
        pd.read_csv(arguments.data / "banking77" / f"{name}.csv") for name in ("train", "test")
    )
    train = train.drop_duplicates("text").sample(frac=1, random_state=0)
    later = train[_FITTED_ROWS:].itertuples()
    new_rows = ({"inputs": [row.text], "labels": [row.category]} for row in later)
    with tempfile.TemporaryDirectory() as folder:
        camels_train.fit(run := Path(folder) / "run", train[:_FITTED_ROWS], label_column="category")
        with serving(run) as url:
            print("| request | a second | median, ms | 99th percentile, ms |")
            print("| --- | --- | --- | --- |")
            measure_changes(url, new_rows, arguments.repeats)
            measure_predictions(url, test["text"].tolist(), new_rows, arguments.seconds)


if __name__ == "__main__":
    main()
