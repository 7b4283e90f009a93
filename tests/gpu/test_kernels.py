"""The kernels at full size, and with CUDA's streams, graphs and devices."""

import pytest
import torch
from torch.nn import functional as F

from camels_ext.losses import anchor_loss, camels_loss, manifold_loss
from cuda_graphs import Captured
from support import tokens
from support.engines import Engine, make_batch

pytestmark = [pytest.mark.native, pytest.mark.gpu]
GPU = Engine("native", "cuda")
SHAPES = [(128, 32, 64, 5), (70, 100, 300, 4), (9, 4200, 8, 10)]


def manifold_by_gram_matrices(z, z_ref):
    """One task's ‖ZZᵀ − RRᵀ‖² = ‖ZᵀZ‖² − 2‖ZᵀR‖² + ‖RᵀR‖², in float64, and its gradient."""
    length = z.double().norm(dim=1, keepdim=True)
    now, then = z / length, F.normalize(z_ref.double())
    moved, shared, stored = now.T @ now, then.T @ now, then.T @ then
    total = moved.square().sum() - 2 * shared.square().sum() + stored.square().sum()
    gradient = (now @ moved).addmm_(then, shared, alpha=-1)
    gradient.addcmul_(now, torch.linalg.vecdot(gradient, now)[:, None], value=-1)
    return total.item(), gradient.mul_(4 / length)


@pytest.mark.parametrize("tasks", [10, 1])
def test_a_million_rows(device, tasks):
    rows = 1_000_000
    z_ref = torch.randn(rows, 64, device=device)
    z = (z_ref + 0.1 * torch.randn_like(z_ref)).requires_grad_()
    task_ids = torch.randint(tasks, (rows,), device=device)
    loss = manifold_loss(z, z_ref, task_ids, backend="native")
    (gradient,) = torch.autograd.grad(loss, z)
    expected = 0.0
    for members in (task_ids == task for task in range(tasks)):
        total, wanted = manifold_by_gram_matrices(z.detach()[members], z_ref[members])
        expected += total / rows**2
        wanted /= rows**2
        assert (gradient[members] - wanted).abs().max() <= 1e-4 * wanted.abs().max()
    assert loss.item() == pytest.approx(expected, rel=1e-4, abs=0)


def step(inputs):
    loss = camels_loss(*inputs, backend="native")
    return loss, torch.autograd.grad(loss, inputs[:2])


def assert_same(actual, batch):
    torch.testing.assert_close(actual, GPU.check(*batch), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_on_a_side_stream(cuda_only, shape):
    batch = make_batch(*shape)
    ready, side = GPU.inputs(*batch), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(ready)  # the first launch loads the kernels, which synchronises
        late = torch.zeros_like(ready[2])
        torch.cuda._sleep(10**8)  # a kernel on any other stream would now read the zeros
        actual = step((*ready[:2], late.copy_(ready[2]), ready[3]))
    side.synchronize()
    assert_same(actual, batch)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_captured_graph_replays_on_new_values(cuda_only, shape):
    inputs, side, graph = (
        GPU.inputs(*make_batch(*shape)),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(inputs)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        outputs = step(inputs)
    for seed in (1, 2):
        batch = make_batch(*shape[:3], tasks=seed + 1, seed=seed)
        batch[2][1 : 1 + seed] = batch[2][0]  # another rank, too
        for static, new in zip(inputs, batch, strict=True):
            static.detach().copy_(new)
        graph.replay()
        assert_same(outputs, batch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("function", [manifold_loss, anchor_loss])
def test_a_captured_graph_replays_on_new_tokens_and_masks(cuda_only, function, dtype):
    z, z_ref = tokens.make_tokens(2, 256, 512, dtype=dtype)
    mask = tokens.make_mask(z)
    static = [GPU.put(t) for t in (z_ref, z, ~mask)]
    static[0].requires_grad_()

    def run():
        loss = function(*static[:2], mask=static[2], backend="native")
        return loss, torch.autograd.grad(loss, static[0], torch.full_like(loss, 2))[0]

    replay = Captured(run)
    for old, new in zip(static, (z, z_ref, mask), strict=True):
        old.detach().copy_(new)
    expected = tokens.expect(function, z, z_ref, mask=mask)
    for actual, wanted in zip(replay(), expected, strict=True):
        assert tokens.relative_error(actual.cpu(), wanted) < (
            1e-4 if dtype == torch.float32 else 6e-3
        )


def test_tensors_on_a_gpu_that_is_not_the_current_one(cuda_only):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    Engine("native", "cuda:1").check(*make_batch(*SHAPES[0]))
    assert torch.cuda.current_device() == 0
