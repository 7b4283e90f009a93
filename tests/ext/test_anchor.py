"""The anchor term, alone and beside the others."""

import math

import pytest
import torch

from camels_ext.losses import CamelsLoss, camels_loss
from support import oracle
from support.engines import make_batch

ALONE = {"lambda_man": 0, "lambda_orth": 0, "lambda_anchor": 3}


@pytest.mark.parametrize("options", [ALONE, {"lambda_anchor": 0.1, "reduction": "pairs"}])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 1, 1), torch.float32),
        ((5, 37, 70), torch.float32),
        ((2, 300, 9), torch.float32),
        ((5, 6, 33), torch.float64),
        ((5, 6, 33), torch.bfloat16),
        ((4, 0, 8), torch.float32),
    ],
    ids=str,
)
def test_values_and_gradients(engine, shape, dtype, options):
    engine.check(*make_batch(*shape, dtype=dtype), **options)


def test_zero_extreme_and_strided_rows(engine):
    z_current, z_replay, z_ref, ids = make_batch(4, 6, 8)
    z_replay[0], z_ref[1] = 0, 0
    z_replay[2] *= 1e30
    z_ref[3] *= 1e-30
    engine.check(z_current, z_replay.T.contiguous().T, z_ref, ids, **ALONE)


def test_it_sees_the_rotation_that_the_manifold_term_cannot(engine):
    z_current, _, z_ref, ids = make_batch(4, 6, 8)
    criterion = CamelsLoss(2, 0, lambda_anchor=0.5, return_terms=True, backend=engine.backend)
    terms = criterion(*engine.inputs(z_current, -z_ref, z_ref, ids))
    oracle.assert_loss(terms.manifold, 0)
    oracle.assert_loss(terms.anchor, 4)
    oracle.assert_loss(terms.loss, 2)


@pytest.mark.parametrize("position", [1, 2])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_gives_nan(engine, position, value):
    batch = make_batch(4, 40, 8)
    batch[position][35, 2] = value
    loss, (_, gradient) = engine.evaluate(*batch, **ALONE)
    assert loss.isnan()
    assert gradient.isnan().all()


def test_first_and_second_derivatives(engine):
    z_current, z_replay, z_ref, ids = engine.inputs(*make_batch(2, 3, 4, dtype=torch.float64))

    def loss(z):
        return camels_loss(z_current, z, z_ref, ids, lambda_anchor=0.7, backend=engine.backend)

    assert torch.autograd.gradcheck(loss, z_replay)
    assert torch.autograd.gradgradcheck(loss, z_replay)


@pytest.mark.dispatcher
def test_a_scheduled_weight_under_torch_compile(engine):
    torch.compiler.reset()
    batch = make_batch(4, 6, 8)
    compiled = torch.compile(camels_loss, fullgraph=True, backend="aot_eager")
    for weight in (0.5, 0.6, 0.7):
        loss = compiled(*engine.inputs(*batch), lambda_anchor=weight, backend=engine.backend)
        oracle.assert_loss(loss, oracle.camels(*batch, lambda_anchor=weight)[0])
