"""The losses straight from their formulas, in float64. It shares no code with the library."""

import torch


def unit(z):
    length = z.norm(dim=1, keepdim=True)
    return torch.where(length > 0, z / torch.where(length > 0, length, 1), 0)


def manifold(z, z_ref, task_ids=None, reduction="batch"):
    rows = len(z)
    ids = [0] * rows if task_ids is None else task_ids.tolist()
    total, pairs = z[:0].sum(), 0
    for task in set(ids):
        members = [row for row in range(rows) if ids[row] == task]
        now, then = unit(z[members]), unit(z_ref[members])
        squares = (now @ now.T - then @ then.T) ** 2
        if reduction == "pairs":
            squares = squares * (1 - torch.eye(len(members), dtype=torch.float64))
        total, pairs = total + squares.sum(), pairs + len(members) * (len(members) - 1)
    return total / max(pairs if reduction == "pairs" else rows * rows, 1)


def anchor(z, z_ref):
    return ((unit(z) - unit(z_ref)) ** 2).sum() / max(len(z), 1)


def _reduce(totals, counts, reduction):
    if reduction == "none":
        return totals / torch.tensor(counts, dtype=torch.float64).clamp(min=1)
    return totals.sum() / max(sum(counts), 1)


def _kept(z, z_ref, mask):
    """Each sample's unmasked tokens, and their references."""
    mask = torch.ones(z.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
    return [(now[own], then[own]) for now, then, own in zip(z, z_ref, mask, strict=True)]


def manifold_of_tokens(z, z_ref, task_ids=None, mask=None, reduction="batch"):
    """Or of rows, for which there may be a value for each."""
    if z.ndim == 2 and reduction != "none":
        return manifold(z, z_ref, task_ids, reduction)
    if z.ndim == 2:
        ids = torch.zeros(len(z)) if task_ids is None else task_ids.long()
        squares = (unit(z) @ unit(z).T - unit(z_ref) @ unit(z_ref).T) ** 2
        return (squares * (ids[:, None] == ids)).mean(dim=1)
    kept = _kept(z, z_ref, mask)
    per_pair = reduction == "pairs"
    counts = [len(now) * (len(now) - per_pair) for now, _ in kept]
    means = [manifold(*pair, reduction="pairs" if per_pair else "batch") for pair in kept]
    return _reduce(torch.stack(means) * torch.tensor(counts), counts, reduction)


def anchor_of_tokens(z, z_ref, mask=None, center=0, scale=1, reduction="mean"):
    if z.ndim == 2:
        z, z_ref, mask = (t if t is None else t[:, None] for t in (z, z_ref, mask))
    kept = [[(t - center) / scale for t in pair] for pair in _kept(z, z_ref, mask)]
    totals = torch.stack([anchor(now, then) * len(now) for now, then in kept])
    return _reduce(totals, [len(now) for now, _ in kept], reduction)


def basis(z_ref, tolerance=1e-6):
    """By SVD, for inputs whose singular values are well clear of the tolerance."""
    _, singular_values, directions = torch.linalg.svd(unit(z_ref), full_matrices=False)
    return directions[singular_values > tolerance].T


def projection(z, basis):
    return ((unit(z) @ basis) ** 2).sum() / max(len(z), 1)


def camels(
    z_current,
    z_replay,
    z_ref,
    task_ids,
    lambda_man=2,
    lambda_orth=1,
    reduction="batch",
    lambda_anchor=0,
):
    """The loss, and its gradients for the first two inputs."""
    z_current, z_replay = (
        z.detach().cpu().double().requires_grad_() for z in (z_current, z_replay)
    )
    z_ref = z_ref.detach().cpu().double()
    loss = lambda_man * manifold(z_replay, z_ref, task_ids, reduction)
    loss = loss + lambda_orth * projection(z_current, basis(z_ref))
    loss = loss + lambda_anchor * anchor(z_replay, z_ref)
    return loss.detach(), torch.autograd.grad(loss, [z_current, z_replay])


def assert_loss(actual, expected):
    relative, absolute = (1e-10, 1e-14) if actual.dtype == torch.float64 else (1e-4, 1e-7)
    assert actual.shape == ()
    assert actual >= 0
    assert abs(actual.item() - float(expected)) <= relative * abs(float(expected)) + absolute


def assert_gradient(actual, expected, z):
    """Compared per unit of each row's length, which makes the tolerance free of scale."""
    assert (actual.dtype, actual.shape) == (z.dtype, z.shape)
    if z.numel() == 0:
        return
    lengths = z.detach().cpu().double().norm(dim=1, keepdim=True)
    assert not actual.cpu()[lengths[:, 0] == 0].any()
    error, expected = (actual.cpu().double() - expected) * lengths, expected * lengths
    relative, absolute = {
        torch.float64: (1e-10, 1e-13),
        torch.float32: (1e-4, 2e-6 / len(z)),
        torch.float16: (1e-3, 1e-6),
        torch.bfloat16: (8e-3, 1e-6),
    }[z.dtype]
    assert error.abs().max() <= relative * expected.abs().max() + absolute
