"""Candidates for the default encoders: frozen, with ten rows of each class, on validation rows."""

import argparse
import tempfile
from pathlib import Path

import torch

import camels_train
from real_work import data

CANDIDATES = {
    "CIFAR-100": ("resnet18.a1_in1k", "resnet50.a1_in1k", "facebook/dinov2-small"),
    "Banking77": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/all-mpnet-base-v2",
    ),
}
_ROWS_PER_CLASS, _IMAGE_CLASSES = 10, 20


def few(rows: data.Rows, classes: int) -> data.Rows:
    chosen = torch.cat([(rows.y == each).nonzero()[:_ROWS_PER_CLASS, 0] for each in range(classes)])
    return data.Rows(rows.x[chosen.numpy()], rows.y[chosen])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    root = parser.parse_args().data_dir
    for name, backbones in CANDIDATES.items():
        work = data.load(name, root, validating=True)
        classes = _IMAGE_CLASSES if work.settings else int(work.train.y.max()) + 1
        train, test = (tuple(few(rows, classes)) for rows in (work.train, work.test))
        for backbone in backbones:
            with tempfile.TemporaryDirectory() as run:
                results = camels_train.fit(run, train, test=test, backbone=backbone)
            print(f"{name}, {backbone}: {results['test']['score']:.1%}", flush=True)


if __name__ == "__main__":
    main()
