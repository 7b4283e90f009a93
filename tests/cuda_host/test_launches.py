"""What the CUDA back end launches. The suite in tests/ext checks its values."""

import pytest
import torch

from camels_ext.losses import anchor_loss, camels_loss, manifold_loss, projection_loss
from support import oracle, tokens
from support.cuda_host import on_the_host, runner
from support.engines import Engine, kahan_rows, make_batch

pytestmark = [pytest.mark.native, pytest.mark.cuda_host]
NATIVE = Engine("native")
ANCHOR_ALONE = {"lambda_man": 0, "lambda_orth": 0, "lambda_anchor": 1}

PANEL = ["factor", "solve"]
BANDS = ["form_bands", "apply_bands"]
MOMENTS = ["accumulate_moments", "reduce_moments", "judge_moments", "apply_moments"]
# (current rows, replay rows, D, tasks), the type, and what runs between "prepare" and "finish".
PATHS = {
    "two panels in one block": ((9, 64, 128, 2), torch.float32, ["products"]),
    "a sliced Gram matrix": (
        (70, 40, 420, 2),
        torch.float32,
        ["gram", "sum_gram", *2 * PANEL, "repair_basis", *BANDS],
    ),
    "one term fused and one in bands": (
        (9, 130, 70, 4),
        torch.float32,
        ["gram", "sum_gram", *3 * PANEL, "repair_basis", "products", *BANDS],
    ),
    "a tall input": (
        (9, 1100, 3, 4),
        torch.float32,
        [
            *["gram", *PANEL, "start_gram_schmidt", *3 * ["gram_schmidt"]],
            *["merge", "merge", "products", *2 * MOMENTS],
        ],
    ),
    "float64 in one block": ((9, 20, 30, 2), torch.float64, ["products"]),
    "a tall float64 input": (
        (9, 300, 5, 1),
        torch.float64,
        ["start_gram_schmidt", *5 * ["gram_schmidt"], "merge", "products", *MOMENTS],
    ),
}


def kernels(stream):
    return [launch.kernel for launch in stream.launches]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("replay", [1, 32, 64])
def test_three_launches_at_the_papers_size_and_one_for_backward(replay, dtype):
    with on_the_host("forward") as stream:
        loss = camels_loss(*NATIVE.inputs(*make_batch(128, replay, 64, 5, dtype=dtype)))
        assert kernels(stream) == ["prepare", "products", "finish"]
        loss.backward()
        assert kernels(stream)[3:] == ["scale"]


@pytest.mark.parametrize(
    ("replay", "width", "expected"),
    [(48, 64, ["anchor"]), (32, 768, ["anchor"]), (300, 20, ["anchor", "finish_anchor"])],
)
def test_the_anchor_term_alone_has_its_own_kernel(replay, width, expected):
    with on_the_host("random") as stream:
        NATIVE.check(*make_batch(16, replay, width), **ANCHOR_ALONE)
    assert kernels(stream) == [*expected, "scale"]
    assert stream.scratch_bytes <= 8 * replay


@pytest.mark.parametrize("path", PATHS)
def test_every_path_gives_the_same_bits_in_any_order_of_threads(path):
    shape, dtype, expected = PATHS[path]
    batch, results = make_batch(*shape, dtype=dtype), []
    for order in ("forward", "reverse", "random"):
        with on_the_host(order, seed=1) as stream:
            results.append(NATIVE.check(*batch))
        assert kernels(stream) == ["prepare", *expected, "finish", "scale"]
    torch.testing.assert_close(results[1:], 2 * results[:1], rtol=0, atol=0)


@pytest.mark.parametrize("path", PATHS)
def test_the_launches_depend_on_the_shapes_alone(path):
    """That is what lets a CUDA graph replay them on other values."""
    shape, dtype, _ = PATHS[path]
    z_current, z_replay, z_ref, task_ids = make_batch(*shape, dtype=dtype)
    plans = []
    for batch in [(z_ref, 0 * task_ids), (torch.ones_like(z_ref), torch.arange(len(z_ref)))]:
        with on_the_host("forward") as stream:
            NATIVE.evaluate(z_current, z_replay, *batch)
        plans.append([(launch.kernel, launch.blocks) for launch in stream.launches])
    assert plans[0] == plans[1]


@pytest.mark.parametrize("rotated", [False, True])
def test_the_float64_pass_works_only_where_a_task_cancels(rotated):
    z_current, z_replay, z_ref, _ = make_batch(0, 600, 16, drift=1e-2)
    if rotated:
        z_replay[300:] = z_replay[300:].roll(1, dims=1)
    with on_the_host("random") as stream:
        NATIVE.check(z_current, z_replay, z_ref, torch.arange(600) // 300)
    first, redo = (run.multiply_adds for run in stream.launches if run.kernel == MOMENTS[0])
    assert first > 0
    assert redo == pytest.approx(first / 2 if rotated else 0, rel=0.1)


@pytest.mark.parametrize("late_direction", [False, True])
def test_gram_schmidt_works_only_where_the_first_rows_do_not_span_everything(late_direction):
    z_current, z_replay, z_ref, task_ids = make_batch(5, 300, 6)
    if late_direction:
        z_ref[:-1, 0] = 0
    with on_the_host("random") as stream:
        NATIVE.check(z_current, z_replay, z_ref, task_ids, lambda_man=0)
    work = [run.multiply_adds for run in stream.launches if run.kernel == "gram_schmidt"]
    assert [count > 0 for count in work] == 6 * [late_direction]


@pytest.mark.parametrize("ill_conditioned", [False, True])
def test_the_basis_is_redone_only_where_it_is_not_orthonormal(ill_conditioned):
    z_current, z_replay, z_ref, task_ids = make_batch(5, 24, 130)
    if ill_conditioned:
        z_ref = kahan_rows(24, 130, 0.6)
    with on_the_host("random") as stream:
        NATIVE.evaluate(z_current, z_replay, z_ref, task_ids, lambda_man=0)
    (work,) = (run.multiply_adds for run in stream.launches if run.kernel == "repair_basis")
    assert (work > 2 * z_ref.numel()) == ill_conditioned


def test_more_rows_than_the_largest_grid():
    rows = 512 * 64 + 70
    _, z, z_ref, _ = make_batch(0, rows, 2, dtype=torch.float64)
    task_ids, basis = torch.randperm(rows) // 2, torch.tensor([[0.6], [0.8]], dtype=torch.float64)
    z.requires_grad_()
    with on_the_host("random") as stream:
        loss = manifold_loss(z, z_ref, task_ids, reduction="pairs") + projection_loss(z, basis)
        (gradient,) = torch.autograd.grad(loss, z)
    assert [run.blocks for run in stream.launches if run.kernel == "products"] == [512, 512]
    now, then = (oracle.unit(t)[task_ids.argsort()].view(-1, 2, 2) for t in (z, z_ref))
    expected = (now.prod(1).sum(1) - then.prod(1).sum(1)).square().mean()
    expected = expected + oracle.projection(z, basis)
    oracle.assert_loss(loss, expected.item())
    oracle.assert_gradient(gradient, torch.autograd.grad(expected, z)[0], z)


@pytest.mark.parametrize(
    ("function", "ref_width", "expected"),
    [
        (anchor_loss, 9, ["anchor_tokens", "anchor_tokens"]),
        (manifold_loss, 9, ["unit_factors", "gram_change", "unit_gradient"]),
        (manifold_loss, 14, ["unit_factors", "unit_factors", "gram_change", "unit_gradient"]),
    ],
)
def test_tokens_give_the_same_bits_in_any_order_of_threads(function, ref_width, expected):
    z, z_ref = tokens.make_tokens(3, 70, 9, ref_width)
    results = []
    for order in ("forward", "reverse", "random"):
        with on_the_host(order, seed=1) as stream:
            results.append(tokens.check(NATIVE, function, z, z_ref, mask=tokens.make_mask(z)))
        assert kernels(stream) == expected
        assert stream.scratch_bytes == 0
    torch.testing.assert_close(results[1:], 2 * results[:1], rtol=0, atol=0)


def test_more_tokens_and_patches_than_the_largest_grid():
    z, z_ref = tokens.make_tokens(1100, 8, 2)
    with on_the_host("random") as stream:
        tokens.check(NATIVE, manifold_loss, z, z_ref, reduction="none")
    assert [run.blocks for run in stream.launches] == [1024, 1024, 1024]


def test_a_failed_allocation_is_blamed_on_memory_only_if_the_device_works():
    after_a_fault = runner().why_allocation_failed(fault="an illegal memory access")
    assert "CUDA error: an illegal memory access" in after_a_fault
    assert "out of memory" not in after_a_fault
    assert runner().why_allocation_failed(fault="") == "CUDA out of memory."
