"""Fine-tuning DINOv2 as a classifier, while Gram anchoring holds the geometry of its patches.

    python examples/gram_anchoring.py [FOLDER]

FOLDER has a folder of images for each class. Without one, the task is to tell how crops of
scikit-learn's two photographs were turned. Needs the `[train]` and `[pretrained]` extras, and
downloads a 90 MB model from the Hugging Face hub.
"""

import argparse
import copy
import timeit
from collections.abc import Callable
from typing import NamedTuple

import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.datasets import ImageFolder
from torchvision.transforms import RandomCrop
from transformers import AutoImageProcessor, AutoModel

from camels_ext.losses import manifold_loss

MODEL = "facebook/dinov2-small"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 8
WEIGHT = 100.0  # of the term, which is a mean of squared cosines and so is small


class Images(NamedTuple):
    pixels: Tensor
    labels: Tensor


class Outcome(NamedTuple):
    drift: float
    accuracy: float


def read_images(folder: str | None, count: int) -> Images:
    """In random order. A folder may give fewer than ``count``."""
    if folder is None:
        photos = [Image.fromarray(photo) for photo in load_sample_images().images]
        turns = torch.randint(4, (count,)).tolist()
        pairs = [(RandomCrop(256)(photos[i % 2]).rotate(90 * n), n) for i, n in enumerate(turns)]
    else:
        data = ImageFolder(folder)
        pairs = [data[i] for i in torch.randperm(len(data))[:count].tolist()]
    images, labels = zip(*pairs, strict=True)
    processor = AutoImageProcessor.from_pretrained(MODEL)
    return Images(processor(list(images), return_tensors="pt").pixel_values, torch.tensor(labels))


def embed(model: nn.Module, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """The class token, and the 256 patches."""
    tokens = model(pixels.to(DEVICE)).last_hidden_state
    return tokens[:, 0], tokens[:, 1:]


def fine_tune(frozen: nn.Module, train: Images, test: Images, weight: float, steps: int) -> Outcome:
    torch.manual_seed(0)
    model = copy.deepcopy(frozen).requires_grad_().train()
    head = nn.Linear(384, int(max(train.labels.max(), test.labels.max())) + 1).to(DEVICE)
    optimizer = torch.optim.AdamW(
        [{"params": model.parameters(), "lr": 1e-5}, {"params": head.parameters(), "lr": 1e-3}]
    )
    for _ in range(steps):
        rows = torch.randperm(len(train.labels))[:BATCH]
        summary, patches = embed(model, train.pixels[rows])
        loss = F.cross_entropy(head(summary), train.labels[rows].to(DEVICE))
        if weight > 0:
            _, anchors = embed(frozen, train.pixels[rows])
            loss = loss + weight * manifold_loss(patches, anchors, backend="native")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    model.eval()
    drifts, guesses = [], []
    with torch.no_grad():
        for pixels in test.pixels.split(BATCH):
            (summary, patches), (_, anchors) = embed(model, pixels), embed(frozen, pixels)
            drifts.append(manifold_loss(patches, anchors, reduction="none", backend="native"))
            guesses.append(head(summary).argmax(dim=1).cpu())
    accuracy = (torch.cat(guesses) == test.labels).float().mean()
    return Outcome(torch.cat(drifts).mean().sqrt().item(), accuracy.item())


def in_plain_pytorch(z: Tensor, z_ref: Tensor) -> Tensor:
    now, then = F.normalize(z, dim=-1), F.normalize(z_ref, dim=-1)
    return F.mse_loss(now @ now.mT, then @ then.mT)


def milliseconds(term: Callable[[Tensor, Tensor], Tensor], anchors: Tensor) -> float:
    """Forward plus backward, at its best."""
    patches = (anchors + 0.1 * torch.randn_like(anchors)).requires_grad_()

    def one_pass() -> float:
        (gradient,) = torch.autograd.grad(term(patches, anchors), patches)
        return gradient[0, 0, 0].item()  # which waits for a GPU

    return 1e3 * min(timeit.repeat(one_pass, number=1, repeat=20))


def main(folder: str | None = None, steps: int = 60, images: int = 600) -> list[Outcome]:
    torch.manual_seed(0)
    pixels, labels = read_images(folder, images)
    held_out = max(1, len(labels) // 5)
    train = Images(pixels[held_out:], labels[held_out:])
    test = Images(pixels[:held_out], labels[:held_out])
    frozen = AutoModel.from_pretrained(MODEL).to(DEVICE).requires_grad_(False).eval()

    print(f"On {held_out} held-out images. Drift is the RMS change of two patches' cosine.")
    outcomes = []
    for name, weight in ("without the term", 0.0), ("with the term", WEIGHT):
        outcomes.append(fine_tune(frozen, train, test, weight, steps))
        print(f"{name}: drift {outcomes[-1].drift:.4f}, accuracy {outcomes[-1].accuracy:.1%}")

    _, anchors = embed(frozen, train.pixels[:BATCH])
    ours = milliseconds(lambda z, z_ref: manifold_loss(z, z_ref, backend="native"), anchors)
    plain = milliseconds(in_plain_pytorch, anchors)
    print(f"The term on {tuple(anchors.shape)}: {ours:.2f} ms, and {plain:.2f} ms in plain PyTorch")
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tunes DINOv2 with and without the term.")
    parser.add_argument("folder", nargs="?", help="with a folder of images for each class")
    parser.add_argument("--steps", type=int, default=60)
    main(**vars(parser.parse_args()))
