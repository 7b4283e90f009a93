"""What the CUDA back end launches. The suite in tests/ext checks its values."""

import pytest
import torch

from camels_ext.losses import camels_loss, manifold_loss
from support import oracle
from support.cuda_host import on_the_host
from support.engines import Engine, make_batch

pytestmark = [pytest.mark.native, pytest.mark.cuda_host]
NATIVE = Engine("native")


def kernels(stream):
    return [launch.kernel for launch in stream.launches]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("replay", [1, 32, 64])
def test_three_launches_at_the_papers_size_and_one_for_backward(replay, dtype):
    with on_the_host("forward") as stream:
        loss = camels_loss(*NATIVE.inputs(*make_batch(128, replay, 64, 5, dtype=dtype)))
        assert kernels(stream) == ["prepare", "terms", "finish"]
        loss.backward()
        assert kernels(stream)[3:] == ["scale"]


@pytest.mark.parametrize("order", ["forward", "reverse", "random"])
@pytest.mark.parametrize(
    ("shape", "basis_in_shared_memory", "span_steps", "merges"),
    [
        ((9, 64, 64, 2), True, 0, 0),
        ((9, 64, 128, 2), False, 0, 0),
        ((9, 40, 420, 2), False, 41, 0),
        ((9, 2049, 2, 30), False, 0, 1),
        ((9, 6200, 3, 150), False, 4, 2),
    ],
)
def test_every_path(order, shape, basis_in_shared_memory, span_steps, merges):
    with on_the_host(order) as stream:
        NATIVE.check(*make_batch(*shape))
    expected = span_steps * ["span_step"] + ["prepare"] + merges * ["merge"]
    assert kernels(stream) == [*expected, "terms", "finish", "scale"]
    assert (stream.launches[span_steps].shared_bytes > 1024) == basis_in_shared_memory


def test_more_rows_than_the_largest_grid():
    rows = 1024 * 32 + 70
    _, z, z_ref, _ = make_batch(0, rows, 2, dtype=torch.float64)
    task_ids = torch.randperm(rows) // 2
    with on_the_host("random") as stream:
        loss = manifold_loss(z.requires_grad_(), z_ref, task_ids, reduction="pairs")
        (gradient,) = torch.autograd.grad(loss, z)
    assert max(launch.blocks for launch in stream.launches) == 1024
    now, then = (oracle.unit(t)[task_ids.argsort()].view(-1, 2, 2) for t in (z, z_ref))
    expected = (now.prod(1).sum(1) - then.prod(1).sum(1)).square().mean()
    oracle.assert_loss(loss, expected.item())
    oracle.assert_gradient(gradient, torch.autograd.grad(expected, z)[0], z)


def test_the_order_of_threads_changes_no_bit():
    batch, results = make_batch(70, 90, 200), []
    for order, seed in [("forward", 0), ("reverse", 0), ("random", 1), ("random", 2)]:
        with on_the_host(order, seed):
            results.append(NATIVE.evaluate(*batch))
    torch.testing.assert_close(results[1:], 3 * results[:1], rtol=0, atol=0)


def test_the_launches_depend_on_the_shapes_alone():
    """That is what lets a CUDA graph replay them on other values."""
    z_current, z_replay, z_ref, task_ids = make_batch(9, 40, 420, tasks=40)
    plans = []
    for batch in [(z_ref, task_ids), (torch.ones_like(z_ref), 0 * task_ids)]:
        with on_the_host("forward") as stream:
            NATIVE.evaluate(z_current, z_replay, *batch)
        plans.append([(launch.kernel, launch.blocks) for launch in stream.launches])
    assert plans[0] == plans[1]


def test_scratch_is_linear_in_the_rows():
    sizes = []
    for rows in (150, 600):
        with on_the_host("forward") as stream:
            NATIVE.evaluate(*make_batch(1, rows, 48, tasks=1))
        sizes.append(stream.scratch_bytes)
    assert sizes[1] <= 4 * sizes[0]
    assert sizes[1] < 600 * 600 * 4
