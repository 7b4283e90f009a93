"""Passing samples through an encoder, in batches and with progress."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from camels_train import progress
from camels_train.data import Samples
from camels_train.learner.network import Encoder
from camels_train.learner.pretrained import ImageEncoder, TextEncoder
from camels_train.learner.pretrained.base import PADDING

_MOST_ROWS, _MOST_IMAGES = 2048, 128
_PIXEL_VALUES, _TOKENS = 2**21, 2**11  # in one batch, on a CPU
_MORE_ON_A_GPU = 8


def with_tokens(encoder: Encoder, samples: Samples, texts: list[str] | None) -> Samples:
    if texts is None:
        return samples
    assert isinstance(encoder.backbone, TextEncoder)
    return replace(samples, held=encoder.backbone.tokenize(texts), read=None)


def _batches(encoder: Encoder, samples: Samples) -> list[Tensor]:
    rows, more = torch.arange(len(samples)), 1 if encoder.device.type == "cpu" else _MORE_ON_A_GPU
    if encoder.backbone is None or (samples.held.ndim == 2 and samples.held.is_floating_point()):
        return list(rows.split(_MOST_ROWS))  # a table, or embeddings
    if isinstance(encoder.backbone, ImageEncoder):
        size = 3 * math.prod(encoder.backbone.pixels.size)
        return list(rows.split(more * min(max(_PIXEL_VALUES // size, 1), _MOST_IMAGES)))
    # Texts of like length go together, so that little is padding.
    lengths, rows = (samples.held != PADDING).sum(dim=1).sort(descending=True, stable=True)
    batches, start = [], 0
    while start < len(rows):
        batches.append(rows[start : start + max(more * _TOKENS // max(int(lengths[start]), 1), 1)])
        start += len(batches[-1])
    return batches


@torch.no_grad()
def in_batches(
    encoder: Encoder, function: Callable[[Tensor], list[Tensor]], samples: Samples, step: str = ""
) -> list[Tensor]:
    """Each of ``function``'s results for all samples, on the CPU. ``step`` is shown as progress."""
    results: list[Tensor] = []
    done = 0
    for rows in _batches(encoder, samples):
        found = function(samples.take(rows).x.to(encoder.device))
        results = results or [torch.empty(len(samples), *f.shape[1:], dtype=f.dtype) for f in found]
        for result, part in zip(results, found, strict=True):
            result[rows] = part.cpu()
        done += len(rows)
        if step:
            progress.report(step, done, len(samples))
    return results


@torch.no_grad()
def through_trunk(encoder: Encoder, samples: Samples, cache_mib: int) -> Samples:
    """The trunk runs once, unless what it gives is no embedding yet, and exceeds the cache."""
    if isinstance(encoder.trunk, nn.Identity):
        return samples

    def trunk(x: Tensor) -> Tensor:
        hidden: Tensor = encoder.trunk(x.to(encoder.device))
        return hidden

    first = trunk(samples.take(torch.arange(1)).x)
    if first.ndim > 2 and first.nbytes * len(samples) > cache_mib * 2**20:
        rows = torch.arange(len(samples))
        return replace(samples, held=rows, read=lambda some: trunk(samples.take(some).x))
    (hidden,) = in_batches(encoder, lambda x: [trunk(x)], samples, "embedding")
    return replace(samples, held=hidden, read=None)
