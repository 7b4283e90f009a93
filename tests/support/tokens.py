"""Inputs for the terms on tokens, and their check against the oracle."""

import torch

from camels_ext.losses import anchor_loss, manifold_loss
from support import oracle

ORACLES = {manifold_loss: oracle.manifold_of_tokens, anchor_loss: oracle.anchor_of_tokens}


def make_tokens(samples, length, width, ref_width=None, *, drift=0.3, dtype=torch.float32):
    """(z, z_ref), with z a drifted z_ref, as far as their widths allow."""
    generator = torch.Generator().manual_seed(0)
    shape = samples, length, max(width, ref_width or 0)
    base, noise = torch.randn(2, *shape, generator=generator, dtype=torch.float64)
    z, z_ref = (base + drift * noise)[..., :width], base[..., : ref_width or width]
    return z.to(dtype).contiguous(), z_ref.to(dtype).contiguous()


def make_mask(z):
    """Scattered, with another share of each sample."""
    generator = torch.Generator().manual_seed(1)
    shares = torch.linspace(0.9, 0.4, len(z)).view(-1, *[1] * (z.ndim - 2))
    return torch.rand(z.shape[:-1], generator=generator) < shares


def make_standardising(z):
    generator = torch.Generator().manual_seed(2)
    center, scale = torch.rand(2, z.shape[-1], generator=generator)
    return {"center": 2 * center - 1, "scale": 3 * scale + 0.2}


def upstream(loss):
    """Another weight for each value, so that no mix-up between samples can hide."""
    weights = 2 - 0.75 * (torch.arange(loss.numel()) % 5)
    return weights.view(loss.shape).to(loss.device, loss.dtype)


def put_options(engine, options):
    moved = {k: engine.put(v) for k, v in options.items() if isinstance(v, torch.Tensor)}
    return options | moved | {"backend": engine.backend}


def evaluate(engine, function, z, z_ref, **options):
    z = engine.put(z).requires_grad_()
    loss = function(z, engine.put(z_ref), **put_options(engine, options))
    return loss.detach().cpu(), torch.autograd.grad(loss, z, upstream(loss))[0].cpu()


def expect(function, z, z_ref, **options):
    z = z.detach().double().requires_grad_()
    loss = ORACLES[function](z, z_ref.double(), **options)
    return loss.detach(), torch.autograd.grad(loss, z, upstream(loss))[0]


def check(engine, function, z, z_ref, **options):
    """Holds the loss and its gradient to the oracle, and returns them."""
    loss, gradient = evaluate(engine, function, z, z_ref, **options)
    expected, expected_gradient = expect(function, z, z_ref, **options)
    assert loss.dtype == (torch.float64 if z.dtype == torch.float64 else torch.float32)
    assert loss.shape == expected.shape
    for value, wanted in zip(loss.flatten(), expected.flatten(), strict=True):
        oracle.assert_loss(value, wanted)
    if (mask := options.get("mask")) is not None:
        assert not gradient[mask == 0].any()
    # The oracle's check compares per unit of a row's length, and wants zeros for a row of zeros.
    lengths = z.nan_to_num(1, 1, 1) if "center" not in options else torch.ones_like(z)
    oracle.assert_gradient(*(t.flatten(0, -2) for t in (gradient, expected_gradient, lengths)))
    return loss, gradient


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()
