"""Where a run's figures are kept, and how they are printed."""

import re
from collections.abc import Sequence
from pathlib import Path


def file_of(out: Path, *parts: object) -> Path:
    return out / (re.sub(r"[^\w.+]+", "-", " ".join(map(str, parts))) + ".json")


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |".replace("|  |", "| |").replace("|  |", "| |"))
    print()
