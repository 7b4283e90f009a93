import pytest
import torch

from camels_ext.losses import orthogonality_loss, projection_loss, subspace_basis
from support import oracle
from support.engines import kahan_rows


def projector(basis):
    return (basis @ basis.T).cpu().double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(0, 4), (1, 1), (5, 9), (48, 64), (70, 130), (90, 12)], ids=str)
def test_an_orthonormal_basis_of_the_span(engine, shape, dtype):
    z_ref = torch.randn(shape).to(dtype)
    basis = subspace_basis(engine.put(z_ref), backend=engine.backend).cpu()
    assert basis.shape == (shape[1], min(shape))
    assert basis.dtype == torch.promote_types(dtype, torch.float32)
    torch.testing.assert_close(basis.T @ basis, torch.eye(min(shape), dtype=basis.dtype))
    expected = projector(oracle.basis(z_ref.double()))
    torch.testing.assert_close(projector(basis), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("rows", "width"), [(40, 64), (70, 90)])
@pytest.mark.parametrize(
    ("dtype", "digits", "tolerance"), [(torch.float32, 4.5, 1e-5), (torch.float64, 9, 1e-13)]
)
def test_an_ill_conditioned_span_stays_orthonormal(engine, rows, width, dtype, digits, tolerance):
    left, right = (torch.linalg.qr(torch.randn(n, rows, dtype=dtype)).Q for n in (rows, width))
    z_ref = left * torch.logspace(0, -digits, rows, dtype=dtype) @ right.T
    basis = subspace_basis(engine.put(z_ref), backend=engine.backend).cpu()
    identity = torch.eye(rows, dtype=dtype)
    torch.testing.assert_close(basis.T @ basis, identity, atol=tolerance, rtol=0)
    expected = projector(oracle.basis(z_ref.double(), tolerance=1e-11))
    torch.testing.assert_close(projector(basis), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("width", [64, 130])
@pytest.mark.parametrize(("rows", "cosine"), [(24, 0.6), (32, 0.6), (48, 0.5)])
def test_large_pivots_can_hide_an_ill_conditioned_span(engine, rows, cosine, width):
    z_ref = engine.put(kahan_rows(rows, width, cosine))
    basis = subspace_basis(z_ref, backend=engine.backend)
    torch.testing.assert_close((basis.T @ basis).cpu(), torch.eye(rows), atol=1e-4, rtol=0)
    for in_the_span in (z_ref, basis.T[-1:]):
        loss = orthogonality_loss(in_the_span, z_ref, backend=engine.backend)
        assert loss.item() == pytest.approx(1, rel=1e-4)


def test_projecting_on_it_is_the_orthogonality_loss(engine):
    z, z_ref = engine.put(torch.randn(7, 16)), engine.put(torch.randn(5, 16))
    options = {"backend": engine.backend}
    torch.testing.assert_close(
        projection_loss(z, subspace_basis(z_ref, **options), **options),
        orthogonality_loss(z, z_ref, **options),
    )


@pytest.mark.parametrize(
    ("truncation", "axes"),
    [
        ({"rank": 0}, []),
        ({"rank": 1}, [2]),
        ({"rank": 2}, [2, 0]),
        ({"rank": 9}, [2, 0, 3]),
        ({"energy": 0.6}, [2]),
        ({"energy": 0.61}, [2, 0]),
        ({"energy": 0.9}, [2, 0]),
        ({"energy": 1}, [2, 0, 3]),
    ],
    ids=str,
)
def test_truncation_keeps_the_leading_directions_of_the_unit_rows(engine, truncation, axes):
    z_ref = torch.eye(5)[[3] + 3 * [0] + 6 * [2]]
    z_ref[0] *= 1000
    basis = subspace_basis(engine.put(z_ref), backend=engine.backend, **truncation)
    assert basis.device.type == engine.device
    torch.testing.assert_close(projector(basis), projector(torch.eye(5)[:, axes]))
