"""Empty, zero, dependent, extreme and non-finite inputs."""

import math

import pytest
import torch

from camels_ext.losses import (
    camels_loss,
    manifold_loss,
    orthogonality_loss,
    projection_loss,
    subspace_basis,
)
from support import oracle
from support.engines import make_batch

NON_FINITE = [math.nan, math.inf, -math.inf]


def test_no_replay_rows(engine):
    z_current, z_replay, z_ref, task_ids = make_batch(5, 0, 8)
    z_current[0, 0] = math.nan
    loss, gradients = engine.evaluate(z_current, z_replay, z_ref, task_ids)
    assert loss == 0
    assert torch.equal(gradients[0], torch.zeros(5, 8))
    assert gradients[1].shape == (0, 8)


def test_no_current_rows(engine):
    loss, _ = engine.check(*make_batch(0, 6, 8, tasks=1))
    assert loss > 0


@pytest.mark.parametrize(("rows", "stored", "width"), [(0, 3, 4), (3, 0, 4), (3, 3, 0), (0, 0, 0)])
def test_an_empty_input_gives_zero_with_a_working_backward(engine, rows, stored, width):
    z = engine.put(torch.ones(rows, width)).requires_grad_()
    z_ref = engine.put(torch.full((stored, width), math.nan))
    losses = [
        orthogonality_loss(z, z_ref, backend=engine.backend),
        projection_loss(z, z_ref.T, backend=engine.backend),
        manifold_loss(z[:0], z_ref[:0], reduction="pairs", backend=engine.backend),
    ]
    for loss in losses:
        assert loss == 0
        assert torch.equal(*torch.autograd.grad(loss, z), torch.zeros_like(z))


@pytest.mark.parametrize(
    ("options", "spoiled"),
    [
        ({"lambda_orth": 0}, [0]),
        ({"lambda_man": 0}, [1]),
        ({"lambda_man": 0, "lambda_orth": 0}, [0, 1, 2]),
    ],
)
def test_a_term_of_weight_zero_ignores_its_inputs(engine, options, spoiled):
    batch = make_batch(5, 6, 8, tasks=2)
    clean = engine.check(*batch, **options)
    for index in spoiled:
        batch[index][1, 1] = math.nan
    torch.testing.assert_close(engine.evaluate(*batch, **options), clean, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["batch", "pairs"])
@pytest.mark.parametrize("replay", [6, 80])
def test_rows_of_zeros(engine, replay, reduction):
    z_current, z_replay, z_ref, _ = make_batch(5, replay, 8)
    z_current[1] = z_replay[0] = z_ref[1] = z_replay[2] = z_ref[2] = 0
    _, gradients = engine.check(z_current, z_replay, z_ref, None, reduction=reduction)
    assert not gradients[0][1].any()
    assert not gradients[1][[0, 2]].any()


def test_references_that_are_all_zero_span_nothing(engine):
    z_current, z_replay, z_ref, task_ids = make_batch(5, 4, 8)
    loss, gradients = engine.evaluate(z_current, z_replay, 0 * z_ref, task_ids, lambda_man=0)
    assert loss == 0
    assert not gradients[0].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("rows", "rank", "width"),
    [(8, 1, 16), (30, 12, 32), (63, 40, 64), (150, 9, 12), (300, 9, 12), (90, 70, 130)],
)
def test_dependent_references_give_their_true_span(engine, rows, rank, width, dtype):
    spanning = torch.randn(rank, width, dtype=torch.float64)
    z_ref = (torch.randn(rows, rank, dtype=torch.float64) @ spanning).to(dtype)
    z_ref[1], z_ref[2], z_ref[3] = z_ref[0], -4 * z_ref[0], 0
    z = torch.randn(11, width, dtype=dtype)
    loss = orthogonality_loss(engine.put(z), engine.put(z_ref), backend=engine.backend)
    oracle.assert_loss(loss, oracle.projection(z.double(), oracle.basis(spanning)))
    assert subspace_basis(engine.put(z_ref), backend=engine.backend).shape == (width, rank)


def test_a_nearly_dependent_pair_invents_no_direction(engine):
    """Taken in order, the pair would magnify the third row's rounding past the tolerance."""
    a, b = torch.randn(2, 32, dtype=torch.float64)
    z_ref = torch.stack([a, a + 1e-4 * b, b]).float()
    assert subspace_basis(engine.put(z_ref), backend=engine.backend).shape[1] == 2


@pytest.mark.parametrize("seed", range(5))
def test_back_ends_agree_where_the_spectrum_crosses_the_tolerance(engine, seed):
    torch.manual_seed(seed)
    z_ref = (torch.randn(48, 48) * torch.logspace(0, -6, 48)) @ torch.randn(48, 64)
    z = torch.randn(32, 64)
    loss = orthogonality_loss(engine.put(z), engine.put(z_ref), backend=engine.backend)
    oracle.assert_loss(loss, orthogonality_loss(z, z_ref, backend="reference"))


@pytest.mark.parametrize("replay", [100, 300])
def test_directions_that_only_late_rows_add(engine, replay):
    z_current, z_replay, z_ref, task_ids = make_batch(5, replay, 8)
    z_ref[:, -1] = z_ref[:-1, -2] = 0
    engine.check(z_current, z_replay, z_ref, task_ids)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-10)])
@pytest.mark.parametrize(("factor", "rank"), [(0.8, 1), (1.25, 2)])
def test_the_rank_tolerance(engine, dtype, tolerance, factor, rank):
    z_ref = engine.put(torch.tensor([[1, 0, 0], [1, factor * tolerance, 0]], dtype=dtype))
    z = engine.put(torch.tensor([[0, 1, 0]], dtype=dtype))
    assert subspace_basis(z_ref, backend=engine.backend).shape[1] == rank
    assert orthogonality_loss(z, z_ref, backend=engine.backend).item() == pytest.approx(
        rank - 1, abs=1e-4
    )


def test_float32_references_keep_their_tolerance_in_a_float64_loss(engine):
    z_ref = engine.put(torch.tensor([[1, 0, 0], [1, 1e-7, 0]]))
    z = engine.put(torch.tensor([[0, 1, 0]], dtype=torch.float64))
    assert orthogonality_loss(z, z_ref, backend=engine.backend) < 1e-12


@pytest.mark.parametrize("replay", [8, 12, 40])
def test_a_full_span_gives_the_constant_one(engine, replay):
    loss, gradients = engine.evaluate(*make_batch(5, replay, 8), lambda_man=0)
    assert loss.item() == pytest.approx(1, abs=1e-6)
    assert gradients[0].abs().max() < 1e-7


@pytest.mark.parametrize("replay", [6, 80])
@pytest.mark.parametrize(("dtype", "exponent"), [(torch.float32, 100), (torch.float64, 900)])
def test_rows_whose_squares_leave_the_range(engine, replay, dtype, exponent):
    *matrices, task_ids = make_batch(6, replay, 8, tasks=1, dtype=dtype)
    expected, expected_gradients = oracle.camels(*matrices, task_ids)
    scales = [2.0 ** (exponent * (torch.arange(len(z), dtype=dtype) % 3 - 1)) for z in matrices]
    scaled = [z * scale[:, None] for z, scale in zip(matrices, scales, strict=True)]
    loss, gradients = engine.evaluate(*scaled, task_ids)
    oracle.assert_loss(loss, expected)
    for i in range(2):
        oracle.assert_gradient(
            gradients[i] * scales[i][:, None], expected_gradients[i], matrices[i]
        )


@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("replay", [6, 80, 300])
@pytest.mark.parametrize("spoiled", range(3))
def test_a_non_finite_input_gives_nan(engine, spoiled, replay, value):
    batch = make_batch(5, replay, 8, tasks=1)
    batch[spoiled][-1, 2] = value
    loss, gradients = engine.evaluate(*batch)
    assert loss.isnan()
    # GradScaler looks at the gradients, not at the loss.
    assert gradients[min(spoiled, 1)].isnan().any()


@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_each_function_gives_nan(engine, dtype, value):
    good = engine.put(torch.randn(4, 8).to(dtype))
    bad = good.clone()
    bad[3, 7] = value
    singletons = engine.put(torch.arange(4))
    options = {"backend": engine.backend}
    for z, z_ref in [(good, bad), (bad, good)]:
        assert manifold_loss(z, z_ref, singletons, reduction="pairs", **options).isnan()
        assert orthogonality_loss(z, z_ref, **options).isnan()
        assert projection_loss(z, z_ref.T, **options).isnan()
        assert projection_loss(z, subspace_basis(z_ref, rank=2, **options), **options).isnan()
    assert orthogonality_loss(bad, 0 * good, **options).isnan()


@pytest.mark.parametrize("row", [0, -1])
@pytest.mark.parametrize("shape", [(300, 4), (70, 40), (40, 130)], ids=str)
def test_a_bad_reference_spoils_the_span_wherever_it_stands(engine, shape, row):
    z_current, z_replay, z_ref, task_ids = make_batch(5, *shape)
    z_ref[row, 1] = math.inf
    loss, gradients = engine.evaluate(z_current, z_replay, z_ref, task_ids, lambda_man=0)
    assert loss.isnan()
    assert gradients[0].isnan().all()


def test_grad_scaler_skips_a_step_that_overflowed(engine):
    z_current, z_replay, z_ref, task_ids = engine.inputs(*make_batch(5, 6, 8))
    before = z_replay.detach().clone()
    optimizer, scaler = torch.optim.SGD([z_replay], 1.0), torch.amp.GradScaler(engine.device)
    loss = camels_loss(z_current, (1e6 * z_replay).half(), z_ref, task_ids, backend=engine.backend)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert torch.equal(z_replay, before)
