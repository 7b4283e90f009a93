"""The terms on tokens inside autograd, autocast, torch.compile and threads."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck

from camels_ext.losses import AnchorLoss, ManifoldLoss, anchor_loss, manifold_loss
from support.tokens import (
    evaluate,
    expect,
    make_mask,
    make_standardising,
    make_tokens,
    put_options,
    relative_error,
    upstream,
)

identical = partial(torch.testing.assert_close, rtol=0, atol=0)
CALLS = ["manifold", "teacher", "anchor", "each row"]
each_call = pytest.mark.parametrize("name", CALLS)


def make_call(name, shape=(2, 3, 4), dtype=torch.float32):
    """(function, z, z_ref, options). There is a value for each sample."""
    z, z_ref = make_tokens(*shape, shape[2] + 2 * (name == "teacher"), dtype=dtype)
    if name == "each row":
        ids = torch.arange(shape[0] * shape[1]) % 2
        return (
            manifold_loss,
            z.flatten(0, 1),
            z_ref.flatten(0, 1),
            {"task_ids": ids, "reduction": "none"},
        )
    options = {"mask": make_mask(z), "reduction": "none"}
    if name == "anchor":
        return anchor_loss, z, z_ref, options | make_standardising(z)
    return manifold_loss, z, z_ref, options


def bind(engine, function, z, z_ref, options):
    """A function of z alone, and z as a leaf."""
    loss = partial(function, z_ref=engine.put(z_ref), **put_options(engine, options))
    return loss, engine.put(z).requires_grad_()


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@each_call
def test_gradcheck(engine, name, check):
    assert check(*bind(engine, *make_call(name, dtype=torch.float64)))


@each_call
def test_a_scaled_loss_retain_graph_and_create_graph(engine, name):
    loss_of, z = bind(engine, *make_call(name))
    loss = loss_of(z)
    loss *= 2  # in place
    (expected,) = grad(loss.sum(), z, retain_graph=True)
    identical(grad(-1024 * loss.sum(), z, retain_graph=True)[0], -1024 * expected)
    torch.testing.assert_close(grad(loss.sum(), z, create_graph=True)[0], expected)


@each_call
def test_the_scale_is_applied_before_gradients_round_to_half(engine, name):
    function, z, z_ref, options = make_call(name)
    z, z_ref = (4096 * z).half(), 4096 * (0.97 * z + 0.03 * z_ref[..., :4])
    expected = expect(function, z, z_ref, **options)[1]
    assert expected.abs().max() < torch.finfo(torch.float16).smallest_normal
    loss_of, z = bind(engine, function, z, z_ref, options)
    loss = loss_of(z)
    assert relative_error(grad(loss, z, 65536 * upstream(loss))[0].cpu(), 65536 * expected) < 1e-3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@each_call
def test_without_gradients(engine, name, mode):
    loss_of, z = bind(engine, *make_call(name))
    with mode():
        loss = loss_of(z)
    assert not loss.requires_grad
    identical(loss, loss_of(z))


@each_call
def test_constants_get_no_gradient(engine, name):
    loss_of, z = bind(engine, *make_call(name))
    constants = [
        t for t in loss_of.keywords.values() if torch.is_tensor(t) and t.is_floating_point()
    ]
    for constant in constants:
        constant.requires_grad_()
    loss_of(z).sum().backward()
    assert [constant.grad for constant in constants] == [None] * len(constants)
    assert not loss_of(z.detach()).requires_grad


@each_call
def test_constants_made_in_inference_mode(engine, name):
    call = make_call(name)
    with torch.inference_mode():
        loss_of, _ = bind(engine, *call)
    z = engine.put(call[1]).requires_grad_()
    loss = loss_of(z)
    identical(grad(loss, z, upstream(loss))[0].cpu(), evaluate(engine, *call[:3], **call[3])[1])


@each_call
def test_references_overwritten_before_backward_give_no_wrong_gradient(engine, name):
    loss_of, z = bind(engine, *make_call(name))
    expected, loss = grad(loss_of(z).sum(), z), loss_of(z).sum()
    loss_of.keywords["z_ref"].zero_()
    if engine.backend == "native":
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            grad(loss, z)
    else:
        identical(grad(loss, z), expected)


@each_call
def test_backward_frees_the_references(engine, name):
    loss_of, z = bind(engine, *make_call(name))
    storage, loss = weakref.ref(loss_of.keywords["z_ref"].untyped_storage()), loss_of(z).sum()
    del loss_of
    loss.backward()
    assert storage() is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@each_call
def test_autocast_changes_nothing(engine, name, dtype):
    function, z, z_ref, options = make_call(name)
    with torch.autocast(engine.device, dtype=dtype):
        actual = evaluate(engine, function, z, z_ref, **options)
    identical(actual, evaluate(engine, function, z, z_ref, **options))


@pytest.mark.dispatcher
@each_call
def test_batched_backward(engine, name):
    loss_of, z = bind(engine, *make_call(name))
    loss, scales = loss_of(z).sum(), engine.put(torch.tensor([1.0, -2]))
    (batched,) = grad(loss, z, scales, is_grads_batched=True, retain_graph=True)
    torch.testing.assert_close(batched[1], -2 * grad(loss, z)[0])


@each_call
def test_torch_func_is_served_by_the_reference(name):
    function, z, z_ref, options = make_call(name)
    loss, pull_back = torch.func.vjp(lambda z: function(z, z_ref, **options), z)
    assert (
        relative_error(*pull_back(upstream(loss)), expect(function, z, z_ref, **options)[1]) < 1e-6
    )


@each_call
def test_the_same_input_gives_the_same_bits_from_several_python_threads(engine, name):
    function, z, z_ref, options = make_call(name, (2, 40, 72))
    run = partial(evaluate, engine, function, z, z_ref, **options)
    with ThreadPoolExecutor(3) as pool:
        results = [future.result() for future in [pool.submit(run) for _ in range(3)]]
    identical(results, 3 * [run()])


@pytest.mark.dispatcher
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compile_with_a_full_graph(engine, compiler):
    torch.compiler.reset()
    options = {"backend": engine.backend}
    manifold = ManifoldLoss(reduction="none", **options)
    anchor = AnchorLoss(**make_standardising(torch.empty(8)), **options).to(engine.device)

    def step(z, z_ref, teacher, mask):
        each = manifold(z, teacher, mask=mask)
        rows = manifold(z[0], teacher[0]).square().sum() + manifold_loss(
            z[0], teacher[0], **options
        )
        plain = manifold_loss(z, z_ref, **options) + anchor_loss(z, z, **options)
        return each.square().sum() + rows + plain + 3 * anchor(z, z_ref, mask=mask), each

    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    # Further sizes make the shapes dynamic. The last has no tokens.
    for shape in [(2, 5), (3, 7), (4, 9), (3, 0)] if compiler == "aot_eager" else [(2, 5)]:
        z, z_ref = make_tokens(*shape, 8)
        inputs = [
            engine.put(t) for t in (z, z_ref, make_tokens(*shape, 11)[0], make_mask(z).long())
        ]
        inputs[0].requires_grad_()
        actual, expected = compiled(*inputs), step(*inputs)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(grad(actual[0], inputs[0]), grad(expected[0], inputs[0]))


@pytest.mark.dispatcher
@pytest.mark.parametrize("function", [manifold_loss, anchor_loss])
def test_compile_serves_batches_of_any_length_with_one_graph(engine, function):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(
        *(engine.put(t).requires_grad_() for t in make_tokens(3, 5, 8)), backend=engine.backend
    )
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in [(2, 9, 8), (5, 30, 8), (2, 1100, 8)]:
            inputs = [engine.put(t).requires_grad_() for t in make_tokens(*shape)]
            actual, expected = (f(*inputs, backend=engine.backend) for f in (compiled, function))
            torch.testing.assert_close(actual, expected)
