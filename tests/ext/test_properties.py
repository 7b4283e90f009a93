"""Invariances of the losses, on seeded random shapes."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from support import oracle
from support.engines import make_batch


@st.composite
def batches(draw):
    shape = [draw(st.integers(*limits)) for limits in [(1, 20), (1, 90), (2, 40), (1, 4)]]
    seed = draw(st.integers(0, 2**16))
    torch.manual_seed(seed)
    return make_batch(*shape, dtype=torch.float64, seed=seed)


reductions = st.sampled_from(["batch", "pairs"])


def random_rotation(width):
    return torch.linalg.qr(torch.randn(width, width, dtype=torch.float64)).Q


@given(batches(), reductions)
def test_float32_matches_the_oracle(engine, batch, reduction):
    engine.check(*(z.float() for z in batch[:3]), batch[3], reduction=reduction)


@given(batches())
def test_invariant_to_a_common_rotation(engine, batch):
    rotation = random_rotation(batch[0].shape[1])
    loss, gradients = engine.evaluate(*batch)
    rotated = engine.evaluate(*(z @ rotation for z in batch[:3]), batch[3])
    torch.testing.assert_close(rotated, (loss, [g @ rotation for g in gradients]))


@given(batches(), reductions)
def test_the_manifold_term_lets_each_task_rotate_freely(engine, batch, reduction):
    z_current, z_replay, z_ref, task_ids = batch
    moved = z_replay.clone()
    for task in task_ids.unique():
        moved[task_ids == task] @= random_rotation(moved.shape[1])
    oracle.assert_loss(
        engine.evaluate(z_current, moved, z_ref, task_ids, reduction=reduction)[0],
        engine.evaluate(*batch, reduction=reduction)[0],
    )


@given(batches())
def test_invariant_to_the_scale_of_each_row(engine, batch):
    scales = [10 ** (4 * torch.randn(len(z), 1, dtype=torch.float64)) for z in batch[:3]]
    loss, gradients = engine.evaluate(
        *(z * s for z, s in zip(batch, scales, strict=False)), batch[3]
    )
    unscaled = [g * s for g, s in zip(gradients, scales, strict=False)]
    torch.testing.assert_close((loss, unscaled), engine.evaluate(*batch))


@given(batches(), reductions)
def test_invariant_to_the_order_of_rows(engine, batch, reduction):
    current, replay = torch.randperm(len(batch[0])), torch.randperm(len(batch[1]))
    loss, gradients = engine.evaluate(*batch, reduction=reduction)
    shuffled = engine.evaluate(
        batch[0][current], *(t[replay] for t in batch[1:]), reduction=reduction
    )
    torch.testing.assert_close(shuffled, (loss, [gradients[0][current], gradients[1][replay]]))
