"""Augmentation of whole batches."""

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.transfer import to_device


def crop_and_flip(images: Tensor) -> Tensor:
    """Shifts each image by up to an eighth of its side, filling with zeros, and mirrors half."""
    count, channels, height, width = images.shape
    margin, device = min(height, width) // 8, images.device
    # Drawn on the CPU, so that a seed gives the same crops on every device.
    top, left = torch.randint(2 * margin + 1, (2, count, 1))
    across = torch.arange(width)
    columns = left + torch.where(torch.rand(count, 1) < 0.5, across, across.flip(0))
    row_starts = (top + torch.arange(height)) * (width + 2 * margin)
    pixels = to_device(row_starts, device)[:, :, None] + to_device(columns, device)[:, None, :]
    padded = F.pad(images, (margin,) * 4).flatten(2)
    sources = pixels.view(count, 1, -1).expand(-1, channels, -1)
    return padded.gather(2, sources).view(images.shape)
