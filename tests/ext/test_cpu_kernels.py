"""The edges of the CPU kernels' tiles, and the shortcuts that they take."""

import pytest
import torch

from camels_ext.losses import subspace_basis
from support import oracle
from support.engines import CPU_FLAGS, make_batch, open_engine

pytestmark = pytest.mark.native

MANIFOLD_ONLY = {"lambda_man": 1, "lambda_orth": 0}
# A tall task is sampled at twelve evenly spaced rows, to guess whether float32 will cancel.
TALL, SAMPLED = 1200, slice(None, None, 100)


@pytest.fixture(params=CPU_FLAGS)
def kernels(request):
    with open_engine(request.param) as engine:
        yield engine


def assert_worked_in_double(kernels, z, z_ref):
    """Only the last rounding to float32 may show."""
    batch = z[:1], z, z_ref, None
    loss, (_, gradient) = kernels.evaluate(*batch, **MANIFOLD_ONLY)
    expected, (_, expected_gradient) = oracle.camels(*batch, **MANIFOLD_ONLY)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-7, abs=0)
    assert (gradient - expected_gradient).norm() < 5e-8 * expected_gradient.norm()


@pytest.mark.parametrize("width", [20, 24, 31, 40, 56, 65, 104])
def test_every_remainder_of_the_tiles_of_the_basis(kernels, width):
    for rank in range(1, 20):
        z_current, z_replay, z_ref, task_ids = make_batch(3, rank + 1, width, tasks=1, seed=rank)
        z_ref[-1] = 2 * z_ref[0]
        kernels.check(z_current, z_replay, z_ref, task_ids)
        basis, expected = subspace_basis(z_ref, backend="native"), oracle.basis(z_ref.double())
        assert basis.shape == (width, rank)
        assert (basis @ basis.T - expected @ expected.T).abs().max() < 5e-7


@pytest.mark.parametrize("width", [3, 24, 70])
def test_a_rotation_that_the_sample_sees(kernels, width):
    _, z, z_ref, _ = make_batch(0, TALL, width, drift=0.02)
    assert_worked_in_double(kernels, z.roll(1, dims=1), z_ref)


def test_a_rotation_that_the_sample_misses(kernels):
    _, z, z_ref, _ = make_batch(0, TALL, 24, drift=0.02)
    z[SAMPLED] = z_ref[SAMPLED] = 0
    assert_worked_in_double(kernels, z.roll(1, dims=1), z_ref)


def test_a_rotation_of_the_sample_alone(kernels):
    """The guess is wrong, so a task that float32 could serve is worked in double."""
    _, z, z_ref, _ = make_batch(0, TALL, 24)
    z[SAMPLED] = z_ref[SAMPLED].roll(1, dims=1)
    assert_worked_in_double(kernels, z, z_ref)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(20, 32), (20, 33), (300, 32), (300, 33)])
def test_rows_that_have_not_moved_give_exactly_zero(kernels, rows, width, dtype):
    batch = make_batch(1, rows, width, tasks=1, drift=0, dtype=dtype)
    loss, (_, gradient) = kernels.evaluate(*batch, **MANIFOLD_ONLY)
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("rows", [20, 300])
@pytest.mark.parametrize("length", [1e-30, 1e-12, 1e11, 1e30])
@pytest.mark.parametrize("stored_length", [1e-30, 1e-12, 1e11, 1e30])
def test_rows_of_very_different_lengths_from_their_references(kernels, rows, length, stored_length):
    z_current, z_replay, z_ref, _ = make_batch(1, rows, 16)
    kernels.check(z_current, length * z_replay, stored_length * z_ref, None, **MANIFOLD_ONLY)


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize(
    "shape", [(64, 32, 768, 4), (130, 203, 500, 3), (1, 2300, 140, 1)], ids=str
)
def test_threads_change_no_bit(kernels, shape, rotated):
    z_current, z_replay, z_ref, task_ids = make_batch(*shape, drift=0.02)
    batch = z_current, z_replay.roll(int(rotated), dims=1), z_ref, task_ids
    torch.set_num_threads(1)
    expected = kernels.evaluate(*batch)
    torch.set_num_threads(3)
    torch.testing.assert_close(kernels.evaluate(*batch), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "width"), [(777, 391), (811, 371)], ids=["pairs", "moments"])
def test_tall_bands_on_one_thread_match_short_ones_on_three(kernels, rows, width):
    batch = make_batch(1, rows, width, tasks=1)
    torch.set_num_threads(1)
    kernels.check(*batch, **MANIFOLD_ONLY)
    expected = kernels.evaluate(*batch, **MANIFOLD_ONLY)
    torch.set_num_threads(3)
    torch.testing.assert_close(kernels.evaluate(*batch, **MANIFOLD_ONLY), expected, rtol=0, atol=0)
