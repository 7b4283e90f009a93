"""The paths that hand their products to torch: tiles, 16-bit factors, and large rows."""

import math
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from camels_ext._native import gram, ops, paths, tiles
from camels_ext.losses import camels_loss, manifold_loss, projection_loss
from support import oracle
from support.engines import make_batch, open_engine
from support.tokens import check, evaluate, expect, make_mask, make_tokens, relative_error

identical = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture
def small_tiles(monkeypatch):
    """Bands of at most 20 tokens, and two samples at a time at a width of 10."""
    for device in ("CPU", "GPU"):
        monkeypatch.setattr(tiles, f"{device}_BAND", 20)
        monkeypatch.setattr(tiles, f"{device}_SCRATCH", 2000)


@pytest.fixture
def factor_types(monkeypatch, engine):
    """Those that the tiles have used. Any CPU is taken to have bfloat16: it is only slower."""
    if engine.backend == "reference":
        pytest.skip("the reference has no factors")
    used, unit_factors = set(), ops.unit_factors
    monkeypatch.setattr(ops, "unit_factors", lambda *a: used.add(a[-1]) or unit_factors(*a))
    monkeypatch.setattr(gram, "CPU_HAS_BFLOAT16", True)
    return used


@pytest.mark.parametrize("reduction", ["batch", "pairs", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("ref_width", [10, 13])
def test_many_tiles(engine, small_tiles, ref_width, dtype, reduction):
    z, z_ref = make_tokens(3, 47, 10, ref_width, dtype=dtype)
    mask = make_mask(z)
    z[~mask], z[0, 45], z_ref[1, 30] = math.nan, 0, 0
    check(engine, manifold_loss, z, z_ref, mask=mask, reduction=reduction)


def test_many_tiles_with_a_value_for_each_row(engine, small_tiles):
    z, z_ref = (t[0] for t in make_tokens(1, 47, 10))
    ids = torch.arange(47) % 3
    loss, _ = check(engine, manifold_loss, z, z_ref, task_ids=ids, reduction="none")
    oracle.assert_loss(loss.mean(), oracle.manifold(z.double(), z_ref.double(), ids))


@pytest.mark.parametrize("ref_width", [3, 5])
def test_tall_samples_form_no_tile(engine, monkeypatch, ref_width):
    monkeypatch.delattr(tiles, "upper_tiles")
    z, z_ref = make_tokens(2, 1100, 3, ref_width)
    mask = make_mask(z)
    z_ref[~mask] = math.nan
    check(engine, manifold_loss, z, z_ref, mask=mask, reduction="none")
    check(engine, manifold_loss, z, z_ref, mask=mask, reduction="pairs")


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            self.values = max(self.values, tensor.numel())
        return result


@pytest.mark.native
def test_no_tensor_grows_with_the_square_of_the_tokens(small_tiles):
    z, z_ref = make_tokens(1, 300, 4)
    with LargestTensor() as largest:
        gram._sample_sums(z, z_ref, None, False, False, True)
        gram._row_gradient(z[0], z_ref[0], None, torch.ones(300))
    assert largest.values == z.numel()


LARGE = 2, 256, 512  # the least work for which 16-bit factors are used


def narrow_type(z):
    return torch.float16 if tiles.on_gpu(z) else torch.bfloat16


@pytest.mark.parametrize("drift", [0.1, 1e-3, 1e-4])
def test_16_bit_factors_stay_accurate_when_tokens_have_barely_moved(engine, factor_types, drift):
    z, z_ref = make_tokens(*LARGE, drift=drift, dtype=torch.bfloat16)
    mask = make_mask(z)
    z[~mask] = math.nan
    loss, gradient = evaluate(engine, manifold_loss, z, z_ref, mask=mask)
    expected, wanted = expect(manifold_loss, z, z_ref, mask=mask)
    assert factor_types == {narrow_type(engine.put(z))}
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3, abs=0)
    assert relative_error(gradient, wanted) < 6e-3
    identical(evaluate(engine, manifold_loss, z, z_ref, mask=mask), (loss, gradient))


@pytest.mark.parametrize("band", [100, 256])
@pytest.mark.parametrize("ref_width", [512, 1400])
def test_16_bit_factors_in_one_tile_and_in_several(
    engine, factor_types, monkeypatch, ref_width, band
):
    for device in ("CPU", "GPU"):
        monkeypatch.setattr(tiles, f"{device}_BAND", band)
    z, z_ref = make_tokens(*LARGE, ref_width, dtype=torch.bfloat16)
    loss, gradient = evaluate(engine, manifold_loss, z, z_ref, reduction="none")
    expected, wanted = expect(manifold_loss, z, z_ref, reduction="none")
    assert factor_types == {narrow_type(engine.put(z))}
    torch.testing.assert_close(loss.double(), expected, rtol=1e-3, atol=0)
    assert relative_error(gradient, wanted) < 7e-3


def test_samples_of_few_tokens_do_not_cost_the_others_their_16_bit_factors(engine, factor_types):
    z, z_ref = make_tokens(4, 256, 256, dtype=torch.bfloat16)
    mask = torch.arange(256) < torch.tensor([256, 4, 1, 0])[:, None]
    gradient = evaluate(engine, manifold_loss, z, z_ref, mask=mask)[1]
    assert factor_types == {narrow_type(engine.put(z))}
    assert relative_error(gradient, expect(manifold_loss, z, z_ref, mask=mask)[1]) < 6e-3


def hard_tokens(kind):
    """Only the last sample is one that bfloat16 products would get wrong."""
    z, z_ref = make_tokens(*LARGE, drift=0.05)
    if kind == "rotated":
        z[-1] = z[-1].roll(1, dims=-1)
    elif kind == "cone":  # as in GPT-2, whose states have a mean cosine of 0.997
        z, z_ref = make_tokens(*LARGE)
        z[-1, :, :3] += 200
        z_ref[-1, :, :3] += 200
    else:
        z_ref = torch.nn.functional.pad(z_ref, (7, 0))
    return z.bfloat16(), z_ref.bfloat16()


@pytest.mark.parametrize("kind", ["rotated", "cone", "teacher"])
def test_16_bit_inputs_stay_accurate_where_bfloat16_products_cancel(engine, factor_types, kind):
    z, z_ref = hard_tokens(kind)
    loss, gradient = evaluate(engine, manifold_loss, z, z_ref, reduction="none")
    expected, wanted = expect(manifold_loss, z, z_ref, reduction="none")
    assert torch.bfloat16 not in factor_types
    torch.testing.assert_close(loss.double(), expected, rtol=1e-3, atol=0)
    assert relative_error(gradient[-1], wanted[-1]) < 1e-2


@pytest.mark.parametrize("moved", [[0], [0, 56], [14, 28]], ids=str)
def test_a_few_tokens_that_moved_far_do_not_hide_a_rotation(engine, factor_types, moved):
    z, z_ref = make_tokens(1, 256, 1024, drift=0.01, dtype=torch.bfloat16)
    z = z.roll(1, dims=-1)
    z[:, moved] = z[:, moved].flip(-1)
    gradient = evaluate(engine, manifold_loss, z, z_ref)[1]
    assert torch.bfloat16 not in factor_types
    assert relative_error(gradient, expect(manifold_loss, z, z_ref)[1]) < 1e-2


def test_no_float16_factors_where_torch_would_sum_them_in_float16(engine, factor_types):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        check(engine, manifold_loss, *make_tokens(*LARGE, dtype=torch.float16))
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert torch.float16 not in factor_types


@pytest.mark.dispatcher
@pytest.mark.parametrize("kind", ["plain", "rotated"])
def test_compile_with_16_bit_factors(engine, factor_types, kind):
    torch.compiler.reset()
    inputs = make_tokens(*LARGE, dtype=torch.bfloat16) if kind == "plain" else hard_tokens(kind)
    compiled = torch.compile(manifold_loss, fullgraph=True, backend="aot_eager")
    identical(evaluate(engine, compiled, *inputs), evaluate(engine, manifold_loss, *inputs))


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(paths, "_LARGE_ON_A_GPU", 1)


@pytest.mark.parametrize("reduction", ["batch", "pairs"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("with_tasks", [False, True])
def test_large_rows_on_a_gpu(engine, factor_types, all_is_large, with_tasks, dtype, reduction):
    z_current, z_replay, z_ref, ids = make_batch(9, 12, 20, dtype=dtype)
    z_current[0] = z_replay[1] = 0
    z_ref[3] = z_ref[2]
    batch = z_current, z_replay, z_ref, ids if with_tasks else None
    engine.check(*batch, lambda_anchor=0.5, reduction=reduction)
    exact = torch.float64 if dtype == torch.float64 else torch.float32
    assert factor_types == ({exact} if tiles.on_gpu(engine.put(z_ref)) else set())


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("spoiled", [0, 1])
def test_a_large_projection_of_what_is_not_finite(engine, all_is_large, spoiled, value):
    z, basis = inputs = engine.put(torch.randn(5, 4)), engine.put(torch.eye(4, 2))
    inputs[spoiled][0, 0] = value
    loss = projection_loss(z.requires_grad_(), basis, backend=engine.backend)
    assert loss.isnan()
    assert torch.autograd.grad(loss, z)[0].isnan().all()


@pytest.mark.dispatcher
@pytest.mark.native
def test_a_gpus_paths_for_large_rows_compile(monkeypatch, all_is_large):
    torch.compiler.reset()
    monkeypatch.setattr(tiles, "on_gpu", lambda z: True)
    *matrices, _ = make_batch(9, 12, 20)
    leaves = [z.requires_grad_() for z in matrices[:2]]
    loss = torch.compile(camels_loss, fullgraph=True, backend="aot_eager")(*matrices)
    expected, gradients = oracle.camels(*matrices, None)
    oracle.assert_loss(loss, expected)
    for z, actual, wanted in zip(leaves, torch.autograd.grad(loss, leaves), gradients, strict=True):
        oracle.assert_gradient(actual, wanted, z)


@pytest.fixture
def select_products():
    select = torch.ops.camels_ext.select_cpu_products
    before = select("")
    yield select
    select(before)


# (current rows, replay rows, D, tasks), each just large enough, and with more than one band.
LARGE_ROWS = {
    "pairs and the projection": (1600, 520, 530, 1),
    "tall pairs": (0, 1560, 790, 1),
    "moments": (0, 1700, 515, 1),
}


@pytest.mark.native
@pytest.mark.parametrize("case", LARGE_ROWS)
def test_large_rows_on_a_cpu(select_products, case):
    batch = make_batch(*LARGE_ROWS[case])
    batch[1][5] = batch[2][7] = 0
    results = {}
    with open_engine("portable") as engine:
        for name in ("own", "torch"):
            assert select_products(name) == name
            with torch.autocast("cpu"):
                results[name] = engine.evaluate(*batch)
        identical(engine.check(*batch), results["torch"])
    torch.testing.assert_close(results["torch"], results["own"], rtol=1e-3, atol=1e-9)
    assert not torch.equal(results["torch"][1][1], results["own"][1][1])  # so torch did multiply


@pytest.mark.native
def test_torchs_product_redoes_a_rotated_tall_task_in_float64(select_products):
    select_products("torch")
    _, z, z_ref, _ = make_batch(0, 1100, 512, drift=1e-3)
    z = z.roll(1, dims=1)
    with open_engine("portable") as engine:
        loss, gradient = evaluate(engine, manifold_loss, z, z_ref)
    expected, wanted = expect(manifold_loss, z, z_ref)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6, abs=0)
    assert relative_error(gradient, wanted) < 1e-6
