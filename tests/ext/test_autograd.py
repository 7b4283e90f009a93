"""The losses inside autograd, torch.compile and threads."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck

from camels_ext.losses import (
    CamelsLoss,
    camels_loss,
    manifold_loss,
    orthogonality_loss,
    projection_loss,
    subspace_basis,
)
from support import oracle
from support.engines import make_batch

identical = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.parametrize(
    "name", ["manifold", "pairs", "tall", "orthogonality", "projection", "camels"]
)
def test_gradcheck(engine, name, check):
    shape = (2, 34, 2, 1) if name == "tall" else (3, 4, 5, 2)
    z_current, z_replay, z_ref, ids = engine.inputs(*make_batch(*shape, dtype=torch.float64))
    options = {"backend": engine.backend}
    basis = subspace_basis(z_ref, **options)
    function, inputs = {
        "manifold": (lambda z: manifold_loss(z, z_ref, ids, **options), [z_replay]),
        "pairs": (lambda z: manifold_loss(z, z_ref, ids, reduction="pairs", **options), [z_replay]),
        "tall": (lambda z: manifold_loss(z, z_ref, **options), [z_replay]),
        "orthogonality": (lambda z: orthogonality_loss(z, z_ref, **options), [z_current]),
        "projection": (lambda z: projection_loss(z, basis, **options), [z_current]),
        "camels": (lambda *z: camels_loss(*z, z_ref, ids, **options), [z_current, z_replay]),
    }[name]
    assert check(function, inputs)


def test_a_scaled_loss_and_retain_graph(engine):
    batch = make_batch(5, 6, 8)
    _, expected = engine.check(*batch)
    inputs = engine.inputs(*batch)
    loss = camels_loss(*inputs, backend=engine.backend)
    for scale in (-4, 1024, 1):
        actual = grad(scale * loss, inputs[:2], retain_graph=True)
        torch.testing.assert_close([g.cpu() / scale for g in actual], expected)


def test_the_scale_is_applied_before_gradients_round_to_half(engine):
    z_current, z_replay, z_ref, _ = make_batch(5, 6, 8, drift=0.01)
    z_replay = (1000 * z_replay).half()
    _, (_, expected) = oracle.camels(z_current, z_replay, z_ref, None)
    assert expected.abs().max() < 1e-5  # subnormal in float16
    inputs = engine.inputs(z_current, z_replay, z_ref, None)
    (actual,) = grad(65536 * camels_loss(*inputs, backend=engine.backend), inputs[1])
    oracle.assert_gradient(actual, 65536 * expected, z_replay)


@pytest.mark.parametrize("derive", [lambda z: z, lambda z: z.square() + z], ids=["same", "derived"])
def test_create_graph_where_one_input_comes_from_the_other(engine, derive):
    _, z, z_ref, _ = make_batch(1, 4, 6, dtype=torch.float64)

    def penalty_gradient(function, z):
        (first,) = grad(function(z, derive(z)), z, create_graph=True)
        return grad(first.square().sum(), z)[0].cpu()

    def exact(a, b):
        return 2 * oracle.manifold(b, z_ref) + oracle.projection(a, oracle.basis(z_ref))

    ours = partial(camels_loss, z_ref=engine.put(z_ref), backend=engine.backend)
    torch.testing.assert_close(
        penalty_gradient(ours, engine.put(z).requires_grad_()),
        penalty_gradient(exact, z.requires_grad_()),
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(engine, mode):
    inputs = engine.inputs(*make_batch(5, 6, 8))
    with mode():
        loss = camels_loss(*inputs, backend=engine.backend)
    assert not loss.requires_grad
    identical(loss, camels_loss(*inputs, backend=engine.backend))


@pytest.mark.parametrize("live", [0, 1])
def test_a_gradient_for_one_input_alone(engine, live):
    batch = make_batch(5, 6, 8)
    inputs = engine.inputs(*batch)
    inputs[1 - live].requires_grad_(False)
    camels_loss(*inputs, backend=engine.backend).backward()
    identical(inputs[live].grad.cpu(), engine.evaluate(*batch)[1][live])


def test_references_and_bases_get_no_gradient(engine):
    z_current, z_replay, z_ref, task_ids = engine.inputs(*make_batch(5, 6, 8))
    options = {"backend": engine.backend}
    z_ref.requires_grad_()
    camels_loss(z_current, z_replay, z_ref, task_ids, **options).backward()
    projection_loss(z_current, z_ref.T, **options).backward()
    assert z_ref.grad is None
    assert not manifold_loss(z_replay.detach(), z_ref, **options).requires_grad
    assert not subspace_basis(z_ref, **options).requires_grad


def test_constants_made_in_inference_mode(engine):
    batch = make_batch(5, 6, 8)
    z_current, z_replay, z_ref, task_ids = engine.inputs(*batch)
    with torch.inference_mode():
        z_ref, task_ids = z_ref.clone(), task_ids.clone()
        basis = subspace_basis(z_ref, backend=engine.backend)
    loss = camels_loss(z_current, z_replay, z_ref, task_ids, backend=engine.backend)
    expected = engine.evaluate(*batch)[1]
    identical([g.cpu() for g in grad(loss, [z_current, z_replay])], expected)
    (projected,) = grad(projection_loss(z_current, basis, backend=engine.backend), z_current)
    torch.testing.assert_close(projected.cpu(), expected[0])


def test_an_input_made_in_inference_mode(engine):
    batch = make_batch(5, 6, 8)
    z_current, *rest = engine.inputs(*batch)
    with torch.inference_mode():
        z_current = z_current.clone()
    camels_loss(z_current, *rest, backend=engine.backend).backward()
    identical(rest[0].grad.cpu(), engine.evaluate(*batch)[1][1])


def test_create_graph_under_autocast(engine):
    batch = make_batch(5, 6, 8)
    inputs = engine.inputs(*batch)
    with torch.autocast(engine.device, dtype=torch.bfloat16):
        actual = grad(camels_loss(*inputs, backend=engine.backend), inputs[:2], create_graph=True)
    torch.testing.assert_close(
        [g.cpu() for g in actual], engine.evaluate(*batch)[1], rtol=1e-4, atol=1e-7
    )


def test_references_overwritten_before_backward(engine):
    batch = make_batch(5, 6, 8)
    inputs = engine.inputs(*batch)
    loss = camels_loss(*inputs, backend=engine.backend)
    inputs[2].zero_()
    actual = grad(loss, inputs[:2], retain_graph=True)
    identical([g.cpu() for g in actual], engine.evaluate(*batch)[1])
    if engine.backend == "native":
        with pytest.raises(RuntimeError, match="modified in place"):
            grad(loss, inputs[:2], create_graph=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [2.0**power for power in (-12, -3, 8, 27)])
def test_half_gradients_round_as_torch_does(engine, dtype, scale):
    batch = make_batch(64, 20, 48, dtype=dtype)
    narrow, wide = engine.inputs(*batch), engine.inputs(*(z.float() for z in batch[:2]), *batch[2:])
    actual, expected = (
        grad(scale * camels_loss(*i, backend=engine.backend), i[:2]) for i in (narrow, wide)
    )
    identical(actual, [g.to(dtype) for g in expected])


@pytest.mark.dispatcher
def test_batched_backward(engine):
    inputs = engine.inputs(*make_batch(5, 6, 8))
    loss, scales = camels_loss(*inputs, backend=engine.backend), engine.put(torch.tensor([1.0, -2]))
    (batched,) = grad(loss, inputs[1], scales, is_grads_batched=True, retain_graph=True)
    torch.testing.assert_close(batched, scales[:, None, None] * grad(loss, inputs[1])[0])


def test_forward_mode_is_served_by_the_reference():
    z, *rest = make_batch(5, 6, 8)
    tangent = torch.randn_like(z)
    with forward_ad.dual_level():
        actual = forward_ad.unpack_dual(
            camels_loss(forward_ad.make_dual(z, tangent), *rest)
        ).tangent
    torch.testing.assert_close(actual, (oracle.camels(z, *rest)[1][0] * tangent).sum().float())


def test_torch_func_is_served_by_the_reference():
    z_current, z_replay, z_ref, task_ids = make_batch(5, 6, 8)
    actual = torch.func.grad(camels_loss)(z_current, z_replay, z_ref, task_ids)
    oracle.assert_gradient(
        actual, oracle.camels(z_current, z_replay, z_ref, task_ids)[1][0], z_current
    )


@pytest.mark.parametrize("shape", [(128, 32, 64, 5), (40, 2500, 8, 1), (200, 100, 200, 1)], ids=str)
def test_the_same_input_gives_the_same_bits(engine, shape):
    batch = make_batch(*shape)
    first = engine.evaluate(*batch)
    for threads in (1, 5):
        if engine.backend == "native":  # the kernels hold to it across thread counts too
            torch.set_num_threads(threads)
        identical(engine.evaluate(*batch), first)


def test_several_python_threads(engine):
    batches = [make_batch(30 + seed, 20 + seed, 48, seed=seed) for seed in range(8)]
    expected = [engine.evaluate(*batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda batch: engine.evaluate(*batch), 3 * batches))
    identical(actual, 3 * expected)


@pytest.mark.dispatcher
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compile_with_a_full_graph(engine, compiler):
    torch.compiler.reset()
    criterion = CamelsLoss(return_terms=True, backend=engine.backend)

    def step(z_current, z_replay, z_ref, task_ids, weight):
        terms = criterion(z_current, z_replay, z_ref, task_ids)
        shared = camels_loss(z_replay, z_replay, z_ref, lambda_man=weight, backend=engine.backend)
        projected = projection_loss(z_current, z_ref.T, backend=engine.backend)
        return 3 * terms.loss + shared + projected, terms.manifold

    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    # A second size makes the shapes dynamic, and has m > D, which warns in eager mode.
    cases = [(5, 6, 8, 1.0), (7, 10, 8, 0.5), (7, 0, 8, 0.5)]
    for *shape, weight in cases if compiler == "aot_eager" else cases[:1]:
        inputs = engine.inputs(*make_batch(*shape))
        actual, expected = compiled(*inputs, weight), step(*inputs, weight)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(grad(actual[0], inputs[:2]), grad(expected[0], inputs[:2]))


@pytest.mark.dispatcher
@pytest.mark.parametrize("function", [camels_loss, manifold_loss, orthogonality_loss])
def test_compile_with_everything_dynamic(engine, function):
    torch.compiler.reset()
    batch = engine.inputs(*make_batch(5, 6, 8))
    inputs = batch if function is camels_loss else batch[1:3]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    actual, expected = (f(*inputs, backend=engine.backend) for f in (compiled, function))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(grad(actual, inputs[0]), grad(expected, inputs[0]))


def test_compile_with_the_default_backend():
    torch.compiler.reset()
    batch = make_batch(5, 10, 8)
    loss = torch.compile(camels_loss, fullgraph=True, backend="aot_eager")(*batch)
    oracle.assert_loss(loss, oracle.camels(*batch)[0])


@pytest.mark.dispatcher
def test_compile_with_scheduled_weights(engine):
    torch.compiler.reset()
    batch = make_batch(5, 6, 8)
    inputs = engine.inputs(*batch)
    compiled = torch.compile(camels_loss, fullgraph=True, backend="aot_eager")
    for step in range(12):  # more values than torch.compile will recompile for
        weights = {"lambda_man": step / 4, "lambda_orth": 1 / (step + 2)}
        loss = compiled(*inputs, backend=engine.backend, **weights)
        gradients = [g.cpu() for g in grad(loss, inputs[:2])]
        torch.testing.assert_close((loss.cpu(), gradients), engine.evaluate(*batch, **weights))
