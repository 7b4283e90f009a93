"""Errors and warnings."""

import math
import warnings

import pytest
import torch

from camels_ext._native import library
from camels_ext.backends import native_status
from camels_ext.losses import (
    AnchorLoss,
    CamelsLoss,
    ManifoldLoss,
    anchor_loss,
    camels_loss,
    manifold_loss,
    orthogonality_loss,
    projection_loss,
    subspace_basis,
)
from support import oracle
from support.engines import make_batch

Z = torch.ones(3, 4)
VALID = {
    camels_loss: {"z_current": Z, "z_replay": Z, "z_ref": Z, "task_ids": torch.arange(3)},
    manifold_loss: {"z": Z, "z_ref": Z},
    anchor_loss: {"z": Z, "z_ref": Z},
    orthogonality_loss: {"z": Z, "z_ref": Z},
    projection_loss: {"z": Z, "basis": Z.T},
    subspace_basis: {"z_ref": Z},
    CamelsLoss: {},
    ManifoldLoss: {},
    AnchorLoss: {},
}
TOKENS = {"z": torch.ones(2, 3, 4), "z_ref": torch.ones(2, 3, 4)}
MASK = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (Z.tolist(), TypeError, "must be a torch.Tensor, got list"),
        (None, TypeError, "must be a torch.Tensor, got NoneType"),
        (Z.long(), TypeError, "must be float16, .* got torch.int64"),
        (Z.cfloat(), TypeError, "must be float16, .* got torch.complex64"),
        (Z.to_sparse(), TypeError, "must be a dense tensor, got layout torch.sparse_coo"),
        (Z[0], ValueError, r"must have the shape \(.*\), got \(4,\)"),
        (Z[None, None], ValueError, r"must have the shape \(.*\), got \(1, 1, 3, 4\)"),
    ],
)
@pytest.mark.parametrize(
    ("function", "name"), [(f, name) for f in VALID for name in VALID[f] if name != "task_ids"]
)
def test_a_bad_matrix_is_named(function, name, value, error, message):
    with pytest.raises(error, match=f"^{name} {message}"):
        function(**VALID[function] | {name: value})


@pytest.mark.parametrize(
    ("function", "name"), [(f, name) for f in VALID for name in VALID[f] if name != "task_ids"]
)
def test_tokens_beside_rows_are_refused(function, name):
    with pytest.raises(ValueError, match=rf"\b{name} .*must have the .*\(1, 3, 4\)"):
        function(**VALID[function] | {name: Z[None]})


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [
        (
            camels_loss,
            {"z_current": Z.T},
            ValueError,
            r"z_current and z_ref .* \(4, 3\) and \(3, 4\)",
        ),
        (
            camels_loss,
            {"z_replay": Z[:2]},
            ValueError,
            r"z_replay and z_ref .* \(2, 4\) and \(3, 4\)",
        ),
        (
            camels_loss,
            {"z_current": Z.to("meta")},
            ValueError,
            "z_ref is on cpu, .* z_current, meta",
        ),
        (camels_loss, {"lambda_man": -1}, ValueError, "lambda_man .* not negative, got -1"),
        (camels_loss, {"lambda_orth": math.nan}, ValueError, "lambda_orth must be finite"),
        (
            camels_loss,
            {"lambda_man": Z[0, 0]},
            TypeError,
            "lambda_man must be a number, got Tensor",
        ),
        (camels_loss, {"backend": "gpu"}, ValueError, "backend must be .* got 'gpu'"),
        (manifold_loss, {"z_ref": Z.to("meta")}, ValueError, "z_ref is on meta, .* z, cpu"),
        (manifold_loss, {"reduction": "sum"}, ValueError, "reduction must be .* got 'sum'"),
        (manifold_loss, {"task_ids": [0, 0, 1]}, TypeError, "task_ids must be a torch.Tensor"),
        (
            manifold_loss,
            {"task_ids": Z[:, 0]},
            TypeError,
            "task_ids .* integer type, got torch.float32",
        ),
        (
            manifold_loss,
            {"task_ids": Z[0].long()},
            ValueError,
            r"task_ids .* \(3,\), .* got \(4,\)",
        ),
        (manifold_loss, {"task_ids": Z[:, 0].long().to("meta")}, ValueError, "task_ids is on meta"),
        (
            orthogonality_loss,
            {"z": Z.T},
            ValueError,
            "z and z_ref must have the same number of col",
        ),
        (projection_loss, {"basis": Z}, ValueError, r"basis .* \(4, k\), .* got \(3, 4\)"),
        (projection_loss, {"basis": Z.T.to("meta")}, ValueError, "basis is on meta"),
        (subspace_basis, {"rank": -1}, ValueError, "rank must not be negative, got -1"),
        (subspace_basis, {"rank": 0.5}, TypeError, "rank must be an integer, got float"),
        (
            subspace_basis,
            {"energy": 95},
            ValueError,
            "energy must be above 0 and at most 1, got 95",
        ),
        (subspace_basis, {"rank": 1, "energy": 0.5}, ValueError, "rank or energy, not both"),
        (CamelsLoss, {"lambda_man": "2"}, TypeError, "lambda_man must be a number, got str"),
        (CamelsLoss, {"backend": "cuda"}, ValueError, "backend must be"),
        (manifold_loss, {"z_ref": Z[:2]}, ValueError, r"^z and z_ref .* \(3, 4\) and \(2, 4\)"),
        (manifold_loss, {"z": Z[None, None]}, ValueError, r"^z must have .* \(B, N, D\)"),
        (manifold_loss, {"mask": Z[:, 0]}, ValueError, "^mask is for tokens"),
        (
            manifold_loss,
            TOKENS | {"task_ids": torch.arange(2)},
            ValueError,
            "^task_ids is for rows",
        ),
        (manifold_loss, TOKENS | {"task_ids": MASK, "mask": MASK}, ValueError, "^task_ids is for"),
        (anchor_loss, {"z_ref": Z[:, :2]}, ValueError, "z and z_ref must have the same shape"),
        (anchor_loss, {"reduction": "pairs"}, ValueError, "^reduction must be .* got 'pairs'"),
        (anchor_loss, {"center": Z}, ValueError, r"^center .* \(4,\), .* got \(3, 4\)"),
        (anchor_loss, {"center": Z[0].to("meta")}, ValueError, "^center is on meta"),
        (anchor_loss, {"scale": 2.0}, TypeError, "^scale must be a torch.Tensor, got float"),
        (anchor_loss, {"scale": Z[0].long()}, TypeError, "^scale must be float16"),
        (AnchorLoss, {"center": [0.0]}, TypeError, "^center must be a torch.Tensor"),
        (AnchorLoss, {"scale": Z}, ValueError, r"^scale must have the shape \(D,\)"),
        (AnchorLoss, {"reduction": "sum"}, ValueError, "^reduction must be"),
        (ManifoldLoss, {"backend": "cuda"}, ValueError, "^backend must be"),
    ],
)
def test_a_bad_argument_is_named(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**VALID[function] | change)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (MASK.tolist(), TypeError, "must be a torch.Tensor"),
        (MASK.cfloat(), TypeError, "must be boolean"),
        (MASK[:, :2], ValueError, r"must have the shape \(2, 3\), .* got \(2, 2\)"),
        (MASK.to("meta"), ValueError, "is on meta"),
        (MASK.triu().log(), ValueError, "must hold only 0 and 1"),
        (MASK.long().cumsum(1), ValueError, "must hold only 0 and 1"),
    ],
)
@pytest.mark.parametrize("function", [manifold_loss, anchor_loss])
def test_a_bad_mask_is_named(function, mask, error, message):
    with pytest.raises(error, match=f"^mask {message}"):
        function(**TOKENS, mask=mask)


def recorded_warnings(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
        function()
    return caught


def test_a_full_span_warns_once_at_the_caller_and_names_the_ways_out(engine):
    inputs = engine.inputs(*make_batch(2, 8, 8))
    (warning,) = recorded_warnings(lambda: CamelsLoss(backend=engine.backend)(*inputs))
    assert warning.filename == __file__
    for way_out in ("smaller replay batch", "wider latent", "subspace_basis"):
        assert way_out in str(warning.message)


@pytest.mark.parametrize(("replay", "lambda_orth"), [(7, 1), (8, 0)])
def test_no_warning_where_the_term_is_live_or_off(engine, replay, lambda_orth):
    batch = make_batch(2, replay, 8)
    assert not recorded_warnings(lambda: engine.evaluate(*batch, lambda_orth=lambda_orth))


def test_the_install_has_the_back_end_it_should(expected_backend):
    assert native_status("cpu").usable == (expected_backend == "native")


def test_without_kernels_the_reference_serves_with_one_warning(monkeypatch, expected_backend):
    if expected_backend == "native":
        monkeypatch.setitem(library.PROBLEMS, "cpu", "the CPU kernels were not built.")
    batch = make_batch(2, 4, 8)
    (warning,) = recorded_warnings(lambda: (camels_loss(*batch), manifold_loss(*batch[1:])))
    assert "the CPU kernels were not built" in str(warning.message)
    oracle.assert_loss(camels_loss(*batch), oracle.camels(*batch)[0])
    with pytest.raises(RuntimeError, match="the CPU kernels were not built"):
        camels_loss(*batch, backend="native")


def test_a_device_without_kernels_gets_the_reference():
    batch = [t.to("meta") for t in make_batch(2, 4, 8)]
    with pytest.warns(UserWarning, match="no kernels for meta tensors"):
        assert camels_loss(*batch).is_meta
