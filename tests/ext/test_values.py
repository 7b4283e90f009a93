"""Values and gradients against the oracle, over sizes, layouts and types."""

import pytest
import torch

from camels_ext.losses import (
    CamelsLoss,
    camels_loss,
    manifold_loss,
    orthogonality_loss,
    projection_loss,
)
from support import oracle
from support.engines import make_batch

# (current rows, replay rows, D, tasks): either side of every tile and of every change of method.
SHAPES = [
    (1, 1, 1, 1),
    (1, 1, 2, 1),
    (3, 2, 3, 2),
    (7, 5, 15, 2),
    (6, 16, 17, 1),
    (128, 32, 64, 5),
    (128, 64, 64, 5),
    (13, 63, 64, 60),
    (97, 49, 65, 1),
    (5, 33, 4, 1),
    (5, 129, 64, 1),
    (20, 700, 20, 3),
    (9, 2100, 7, 1),
    (2, 290, 136, 1),
    (200, 100, 300, 4),
    (3, 4, 1100, 2),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_size(engine, shape, dtype):
    loss, _ = engine.check(*make_batch(*shape, dtype=dtype))
    assert loss.dtype == dtype


@pytest.mark.parametrize("shape", [(4, 20, 32, 3), (4, 200, 8, 2), (4, 9, 16, 200)], ids=str)
def test_pairs_reduction(engine, shape):
    engine.check(*make_batch(*shape), reduction="pairs", lambda_man=0.7, lambda_orth=3)


@pytest.mark.parametrize("reduction", ["batch", "pairs"])
@pytest.mark.parametrize(
    "sizes", [(1, 255, 256, 3, 257), (300, 30, 520, 2), (63, 449, 256, 64)], ids=str
)
def test_tall_and_short_tasks_side_by_side(engine, sizes, reduction):
    z_current, z_replay, z_ref, _ = make_batch(0, sum(sizes), 6)
    task_ids = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    z_replay[::50] = z_ref[::75] = 0
    engine.check(z_current, z_replay, z_ref, task_ids, reduction=reduction)


def test_pairs_reduction_is_zero_without_pairs(engine):
    batch = *make_batch(4, 6, 8)[:3], torch.arange(6)
    loss, gradients = engine.evaluate(*batch, reduction="pairs", lambda_orth=0)
    assert loss == 0
    assert not gradients[1].any()


def test_values_worked_by_hand(engine):
    z_ref = engine.put(torch.tensor([[2.0, 0, 0], [0, 3, 0]]))
    z = engine.put(torch.tensor([[1.0, 0, 0], [3, 0, 4]]))  # a cosine of 0.6, where 0 is stored
    options = {"backend": engine.backend}
    oracle.assert_loss(manifold_loss(z, z_ref, **options), 2 * 0.36 / 4)
    oracle.assert_loss(manifold_loss(z, z_ref, reduction="pairs", **options), 0.36)
    assert manifold_loss(z, z_ref, engine.put(torch.tensor([0, 1])), **options) < 1e-12
    oracle.assert_loss(orthogonality_loss(z, z_ref, **options), (1 + 0.36) / 2)
    oracle.assert_loss(camels_loss(z, z, z_ref, **options), 2 * 0.18 + 0.68)


def test_the_functions_and_the_module_agree(engine):
    inputs = z_current, z_replay, z_ref, task_ids = engine.inputs(*make_batch(9, 12, 16))
    options = {"backend": engine.backend}
    manifold = manifold_loss(z_replay, z_ref, task_ids, **options)
    orthogonality = orthogonality_loss(z_current, z_ref, **options)
    terms = CamelsLoss(3, 0.5, return_terms=True, **options)(*inputs)
    expected = 3 * manifold + 0.5 * orthogonality, manifold, orthogonality, 0 * manifold
    torch.testing.assert_close(terms, expected)
    assert not terms.manifold.requires_grad
    assert not terms.orthogonality.requires_grad
    torch.testing.assert_close(
        torch.autograd.grad(terms.loss, inputs[:2]),
        torch.autograd.grad(3 * manifold + 0.5 * orthogonality, inputs[:2]),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "width", "rank"), [(1, 1, 1), (50, 33, 7), (130, 300, 70)])
def test_projection_loss(engine, rows, width, rank, dtype):
    z = engine.put(torch.randn(rows, width).to(dtype)).requires_grad_()
    basis = torch.linalg.qr(torch.randn(width, rank, dtype=torch.float64)).Q
    loss = projection_loss(z, engine.put(basis), backend=engine.backend)
    exact = z.detach().cpu().double().requires_grad_()
    expected = oracle.projection(exact, basis)
    oracle.assert_loss(loss, expected.item())
    oracle.assert_gradient(*torch.autograd.grad(loss, z), *torch.autograd.grad(expected, exact), z)


LAYOUTS = {
    "transposed": lambda z: z.T.contiguous().T,
    "every other column": lambda z: z.repeat_interleave(2, dim=1)[:, ::2],
    "offset rows": lambda z: torch.nn.functional.pad(z, (1, 2, 1, 0))[1:, 1:-2],
    "one row expanded": lambda z: z[:1].expand_as(z),
}


@pytest.mark.parametrize("replay", [10, 90])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(engine, layout, replay):
    *matrices, task_ids = make_batch(7, replay, 16, tasks=2)
    engine.check(*map(LAYOUTS[layout], matrices), task_ids.repeat_interleave(3)[::3])


def test_offsets_beyond_32_bits(engine):
    z_current, z_replay, z_ref, task_ids = make_batch(3, 3, 8, tasks=1, dtype=torch.float16)
    # Four gigabytes, of which the system provides only the pages that are touched.
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=engine.device)
    far_apart = storage.as_strided((3, 8), (2**30 + 8, 1)).copy_(z_replay)
    inputs = engine.put(z_current), far_apart, engine.put(z_ref)
    expected, _ = oracle.camels(z_current, z_replay, z_ref, task_ids)
    oracle.assert_loss(camels_loss(*inputs, backend=engine.backend), expected)


def test_inputs_are_never_written_to(engine):
    batch = make_batch(7, 80, 16, tasks=2)
    inputs = engine.inputs(*batch)
    camels_loss(*inputs, backend=engine.backend).backward()
    for before, after in zip(batch, inputs, strict=True):
        assert torch.equal(before, after.detach().cpu())


@pytest.mark.parametrize(
    "dtype", [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
def test_task_ids_of_any_integer_type(engine, dtype):
    *matrices, which = make_batch(3, 40, 8, tasks=5)
    limits = torch.iinfo(dtype)
    ids = [limits.max, limits.max - 1, limits.max // 2, limits.min, 1]
    engine.check(*matrices, torch.tensor([ids[i] for i in which], dtype=dtype))


def test_no_task_ids_means_one_task(engine):
    engine.check(*make_batch(3, 12, 16)[:3], None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("replay", [12, 100])
def test_half_precision_accumulates_in_float32(engine, dtype, replay):
    loss, _ = engine.check(*make_batch(9, replay, 20, tasks=2, dtype=dtype))
    assert loss.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_finite_half_value_is_read_exactly(engine, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    z = engine.put(values[values.isfinite()].view(-1, 128))
    basis = engine.put(torch.linalg.qr(torch.randn(128, 2)).Q)
    losses = [projection_loss(rows, basis, backend=engine.backend) for rows in (z, z.float())]
    torch.testing.assert_close(*losses, rtol=1e-6, atol=0)


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_reference_stored_in_another_type(engine, stored):
    z_current, z_replay, z_ref, task_ids = make_batch(9, 12, 20)
    loss, _ = engine.check(z_current, z_replay, z_ref.to(stored), task_ids)
    assert loss.dtype == torch.float32


def test_inputs_of_mixed_types(engine):
    z_current, z_replay, z_ref, task_ids = make_batch(9, 12, 20)
    loss, _ = engine.check(z_current.bfloat16(), z_replay.double(), z_ref, task_ids)
    assert loss.dtype == torch.float64


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(engine, dtype):
    batch = make_batch(9, 12, 20)
    inputs = engine.inputs(*batch)
    with torch.autocast(engine.device, dtype=dtype):
        loss = camels_loss(*inputs, backend=engine.backend)
    gradients = [g.cpu() for g in torch.autograd.grad(loss, inputs[:2])]
    torch.testing.assert_close((loss.cpu(), gradients), engine.evaluate(*batch), rtol=0, atol=0)


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("drift", [0, 1e-4, 1e-2])
@pytest.mark.parametrize(("replay", "width"), [(24, 32), (600, 32), (1500, 3)])
def test_near_a_rotation_of_the_reference(engine, replay, width, drift, rotated):
    """Training lives here, and it is where a difference of Gram matrices cancels."""
    z_current, z_replay, z_ref, _ = make_batch(2, replay, width, drift=drift, dtype=torch.float64)
    z_replay, z_ref = z_replay + 2, z_ref + 2  # a narrow cone, as trained embeddings form
    if rotated:
        z_replay = z_replay @ torch.linalg.qr(torch.randn(width, width, dtype=torch.float64)).Q
    batch = z_current.float(), z_replay.float(), z_ref.float(), None
    loss, _ = engine.check(*batch, lambda_man=1, lambda_orth=0)
    # Far tighter than the promise's 1e-7, which the cancelling form would nearly meet.
    expected, _ = oracle.camels(*batch, lambda_man=1, lambda_orth=0)
    assert abs(loss - expected) <= 1e-2 * expected + 1e-13


@pytest.fixture(scope="module")
def trained_embeddings():
    """Digits under an encoder trained on them, and under that encoder after a second task."""
    from sklearn.datasets import load_digits

    torch.manual_seed(0)
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    x = x.float() / 16
    encoder = torch.nn.Sequential(
        torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 64)
    )
    head = torch.nn.Linear(64, 10)
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 1e-2)

    def train(inputs, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            logits = head(torch.nn.functional.normalize(encoder(inputs)))
            torch.nn.functional.cross_entropy(logits, y).backward()
            optimizer.step()
        return (logits.argmax(1) == y).float().mean()

    assert train(x, 150) > 0.97
    z_ref, permuted = encoder(x).detach(), x[:, torch.randperm(64)]
    train(permuted, 3)
    return encoder(permuted).detach(), encoder(x).detach(), z_ref


@pytest.mark.parametrize("replay", [32, 48, 60, 900])
def test_embeddings_of_a_trained_encoder(engine, trained_embeddings, replay):
    z_current, z_replay, z_ref = trained_embeddings
    assert torch.linalg.cond(oracle.unit(z_ref[:replay].double())) > 100
    engine.check(z_current[:128], z_replay[:replay], z_ref[:replay], torch.arange(replay) % 3)
