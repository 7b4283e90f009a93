"""What `fit` costs beyond embedding the data, and what a late `learn` costs beyond an early one."""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import pandas as pd
import timm
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer

import camels_train
from camels_train.config.fitting import DEFAULT_BACKBONES
from real_work.data import RESNET

_STAGES, _ROWS_PER_STAGE, _IMAGES_PER_CLASS = 50, 200, 100


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def embed_texts(table: Path) -> None:
    model = SentenceTransformer(DEFAULT_BACKBONES["text"], device="cpu")
    model.encode(pd.read_csv(table)["text"].tolist(), batch_size=128)


@torch.no_grad()
def embed_images(folder: Path) -> None:
    model = timm.create_model(RESNET, pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(folder.glob("*/*"))
    for start in range(0, len(paths), 16):
        images = torch.stack([prepare(Image.open(path)) for path in paths[start : start + 16]])
        model(images.contiguous(memory_format=torch.channels_last))


def compare_fits(root: Path, work: Path) -> None:
    table, photos = root / "banking77" / "train.csv", work / "photos"
    for folder in (root / "eurosat").iterdir():
        (photos / folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[:_IMAGES_PER_CLASS]:
            shutil.copy(path, photos / folder.name)
    for name, data, embed, backbone in [
        ("Banking77", table, embed_texts, None),
        ("EuroSAT", photos, embed_images, RESNET),
    ]:
        alone = seconds(partial(embed, data))
        whole = seconds(partial(camels_train.fit, work / name, data, backbone=backbone))
        print(f"{name}: embedding {alone:.1f} s, fit {whole:.1f} s, {whole / alone:.2f}x")


def compare_stages(root: Path, work: Path) -> None:
    """The file is sorted by class, so the stages keep bringing new ones."""
    frame = pd.read_csv(root / "banking77" / "train.csv")
    stages = [frame.iloc[n * _ROWS_PER_STAGE :][:_ROWS_PER_STAGE] for n in range(_STAGES)]
    camels_train.fit(work / "2", stages[0])
    shutil.copytree(work / "2", work / str(_STAGES))
    for stage in stages[1:-1]:
        camels_train.learn(work / str(_STAGES), stage)
    times: dict[int, list[float]] = {2: [], _STAGES: []}
    for repeat in range(3):
        for number, own in times.items():
            run = shutil.copytree(work / str(number), work / f"{number}-{repeat}")
            own.append(seconds(partial(camels_train.learn, run, stages[-1])))
    early, late = map(median, times.values())
    print(f"learn: {early:.1f} s as stage 2, {late:.1f} s as stage {_STAGES}, {late / early:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    root = parser.parse_args().data_dir
    with tempfile.TemporaryDirectory() as work:
        compare_stages(root, Path(work))
        compare_fits(root, Path(work))


if __name__ == "__main__":
    main()
