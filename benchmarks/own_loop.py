"""`Rehearsal` beside replay written by hand, in a user's loop on class-incremental images.

Every row gets four candidate settings, scored on validation images with one seed. The best runs on
the test images with three others. Finished runs are kept in --out, so it can be started again.

Needs timm, and CIFAR-10 and CIFAR-100 as DATA/cifar10/{train,test}/<class>/*, and likewise.
"""

import argparse
import functools
import json
import math
import multiprocessing
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.io import ImageReadMode, decode_image

from by_hand import ReplayByHand
from camels_ext.backends import has_bfloat16
from camels_ext.rehearsal import Rehearsal
from camels_train.experiments.augment import crop_and_flip

TASKS, BATCH, CAPACITY, TUNING_SEED, SEEDS = 5, 32, 500, 100, (0, 1, 2)
MARGIN = {"margin": 0.55}
ROWS: dict[str, dict[str, Any]] = {
    "replay, as published": {"by_hand": True},
    "DER++, as published": {"by_hand": True},
    "camels": {"method": "camels"},
    "camels-plus": {"method": "camels-plus"},
    "er with the margin": {"method": "er", **MARGIN},
    "derpp with the margin": {"method": "derpp", **MARGIN},
}


class Work(NamedTuple):
    folder: str
    classes: int
    images: int  # of each class, to train on
    held_out: int  # likewise to validate on, and at most twice as many to test on
    epochs: int
    rates: tuple[float, ...]  # DER++ takes the first two
    logit_weights: tuple[float, float]


WORK = {
    "convnet": Work("cifar10", 10, 1000, 500, 4, (1e-3, 2e-3, 4e-3, 5e-4), (0.03, 0.1)),
    "resnet18": Work("cifar100", 50, 100, 50, 2, (3e-3, 5e-3, 2e-3, 1e-3), (0.1, 0.3)),
}


def candidates(work: str, row: str) -> list[dict[str, float]]:
    """Four rates, or for DER++ two rates with two weights. Our methods keep their defaults."""
    *_, rates, weights = WORK[work]
    if "der" in row.lower():
        return [{"lr": lr, "lambda_logits": weight} for lr in rates[:2] for weight in weights]
    return [{"lr": lr} for lr in rates]


def _scaled(images: Tensor) -> Tensor:
    return ((images / 255 - 0.45) / 0.225).contiguous(memory_format=torch.channels_last)


class ConvNet(nn.Sequential):
    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for narrow, wide in [(3, 16), (16, 32), (32, 64), (64, 128)]:
            convolution = nn.Conv2d(narrow, wide, 3, padding=1, bias=False)
            layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(wide), nn.ReLU()]
        super().__init__(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(512, 128))

    def forward(self, images: Tensor) -> Tensor:
        z: Tensor = super().forward(_scaled(images))  # type: ignore[no-untyped-call]
        return z


class InBfloat16(nn.Module):
    """For speed alone, on a processor that has that type. Every row gets the same network."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, has_bfloat16(torch.device("cpu"))):
            z: Tensor = self.inner(x.contiguous(memory_format=torch.channels_last))
        return z.float()


def _as_product(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """The same convolution. For a 2 x 2 output, a CPU runs it twice as fast in this form."""
    size, stride, margin = layer.kernel_size[0], layer.stride[0], int(layer.padding[0])
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, *[margin] * 4))
    patches = padded.unfold(1, size, stride).unfold(2, size, stride).movedim(3, 5).flatten(3)
    return F.linear(patches, layer.weight.permute(0, 2, 3, 1).flatten(1)).permute(0, 3, 1, 2)


def _resnet() -> Any:
    import timm

    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True)
    for layer in resnet.layer4.modules():
        if isinstance(layer, nn.Conv2d):
            vars(layer)["forward"] = functools.partial(_as_product, layer)
    return resnet


@functools.cache
@torch.no_grad()
def _data(root: Path, work: str, part: str) -> tuple[Tensor, Tensor]:
    """ResNet-18's first three stages are frozen, so their output at 64 px is computed once."""
    folder, classes, images, held_out, *_ = WORK[work]
    source, own = {
        "train": ("train", slice(images)),
        "validation": ("train", slice(images, images + held_out)),
        "test": ("test", slice(2 * held_out)),
    }[part]
    files = [sorted(c.iterdir())[own] for c in sorted((root / folder / source).iterdir())[:classes]]
    x = torch.stack([decode_image(file, ImageReadMode.RGB) for each in files for file in each])
    if work == "resnet18":
        trunk = nn.Sequential(*list(_resnet().children())[:7]).eval()
        enlarged = (F.interpolate(_scaled(p), scale_factor=2, mode="bilinear") for p in x.split(64))
        x = torch.cat([trunk(part) for part in enlarged])
    return x, torch.arange(classes).repeat_interleave(torch.tensor(list(map(len, files))))


def _learner(encoder: nn.Module, head: nn.Module, options: dict[str, Any]) -> Any:
    if options.pop("by_hand", False):
        return ReplayByHand(encoder, head, CAPACITY, **options)
    return Rehearsal(encoder, F.cross_entropy, CAPACITY, head=head, **options)


def accuracy(root: Path, work: str, row: str, settings: dict[str, float], seed: int) -> float:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    x, y = _data(root, work, "train")
    x_held, y_held = _data(root, work, "validation" if seed == TUNING_SEED else "test")
    torch.manual_seed(seed)
    augment: Callable[[Tensor], Tensor] | None = None
    if work == "convnet":
        encoder, width, augment = InBfloat16(ConvNet()), 128, crop_and_flip
    else:
        last_stage = nn.Sequential(_resnet().layer4, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        encoder, width = InBfloat16(last_stage), 512
    head, options = nn.Linear(width, WORK[work].classes), ROWS[row] | settings
    rate = options.pop("lr")
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], rate, fused=True)
    learner = _learner(encoder, head, options | {"augment": augment})
    for task in range(TASKS):
        own = (y * TASKS // WORK[work].classes == task).nonzero()[:, 0]
        epochs = (own[torch.randperm(len(own))] for _ in range(WORK[work].epochs))
        batches = [rows for epoch in epochs for rows in epoch.split(BATCH)]
        for step, rows in enumerate(batches):
            optimizer.param_groups[0]["lr"] = (
                rate * (1 + math.cos(math.pi * step / len(batches))) / 2
            )
            optimizer.zero_grad()
            learner.observe(x[rows], y[rows]).backward()
            optimizer.step()
        learner.end_task()
    with torch.no_grad():
        logits = torch.cat([head(encoder.eval()(part)) for part in x_held.split(128)])
    return 100 * (logits.argmax(dim=1) == y_held).float().mean().item()


def _remembered(out: Path, root: Path, *run: Any) -> float:
    file = out / ("".join(c if c.isalnum() else "_" for c in str(run)) + ".json")
    if not file.exists():
        file.write_text(json.dumps(accuracy(root, *run)))
    return float(json.loads(file.read_text()))


def _line(out: Path, root: Path, work: str, row: str) -> str:
    tried = candidates(work, row)
    scores = [_remembered(out, root, work, row, each, TUNING_SEED) for each in tried]
    best = tried[scores.index(max(scores))]
    found = [_remembered(out, root, work, row, best, seed) for seed in SEEDS]
    result = f"{statistics.mean(found):.1f} ± {statistics.stdev(found):.1f}"
    return f"| {work} | {row} | {result} | {best} | {', '.join(f'{s:.1f}' for s in scores)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path, default=Path("build/own-loop"))
    parser.add_argument("--jobs", type=int, default=2)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    print("| work | method | test accuracy | chosen | validation scores |\n" + "| --- " * 5 + "|")
    with multiprocessing.get_context("spawn").Pool(given.jobs) as pool:
        jobs = [(given.out, given.data_dir, work, row) for work in WORK for row in ROWS]
        for line in [pool.apply_async(_line, job) for job in jobs]:
            print(line.get(), flush=True)
