"""The manifold and anchor terms on tokens: values, masks, layouts and types."""

import math
from functools import partial

import pytest
import torch

from camels_ext.losses import AnchorLoss, ManifoldLoss, anchor_loss, camels_loss, manifold_loss
from support import oracle
from support.tokens import check, evaluate, expect, make_mask, make_standardising, make_tokens

identical = partial(torch.testing.assert_close, rtol=0, atol=0)
both_terms = pytest.mark.parametrize("function", [manifold_loss, anchor_loss])

# (B, N, D): either side of a vector, a quad and a patch, and more tokens than twice the width.
SHAPES = [(1, 1, 1), (2, 1, 5), (3, 7, 16), (2, 33, 17), (2, 65, 130), (5, 70, 3), (1, 3, 1100)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@both_terms
def test_any_size(engine, function, shape, dtype):
    z, z_ref = make_tokens(*shape, dtype=dtype)
    check(engine, function, z, z_ref)
    check(engine, function, z, z_ref, mask=make_mask(z), reduction="none")


@pytest.mark.parametrize("reduction", ["batch", "pairs", "none"])
@pytest.mark.parametrize("widths", [(12, 12), (5, 21), (21, 5)], ids=str)
def test_the_manifold_terms_reductions_at_any_two_widths(engine, widths, reduction):
    z, z_ref = make_tokens(3, 9, *widths)
    z[0, 1] = z_ref[1, 2] = z[2, 3] = z_ref[2, 3] = 0  # the first two move the diagonal
    check(engine, manifold_loss, z, z_ref, reduction=reduction)
    check(engine, manifold_loss, z, z_ref, mask=make_mask(z), reduction=reduction)


@pytest.mark.parametrize("given", [["center"], ["scale"], ["center", "scale"]], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("as_rows", [False, True])
def test_the_standardised_anchor(engine, as_rows, reduction, given):
    z, z_ref = (t.flatten(0, 1) if as_rows else t for t in make_tokens(3, 6, 37))
    options = {name: make_standardising(z)[name] for name in given}
    check(engine, anchor_loss, z, z_ref, mask=make_mask(z), reduction=reduction, **options)


def test_values_worked_by_hand(engine):
    z_ref = torch.tensor([[[2.0, 0], [0, 3]], [[1, 0], [9, 9]]])
    z = torch.tensor([[[1.0, 0], [3, 4]], [[0, 5], [7, 7]]])
    mask = torch.tensor([[1, 1], [1, 0]])

    def value(function, **options):
        return evaluate(engine, function, z, z_ref, mask=mask, **options)[0].tolist()

    # A cosine of 0.6 where 0 is stored, among four pairs and one. Distances² of 0, 0.4 and 2.
    assert value(manifold_loss) == pytest.approx(2 * 0.36 / 5)
    assert value(manifold_loss, reduction="pairs") == pytest.approx(0.36)
    assert value(manifold_loss, reduction="none") == pytest.approx([0.18, 0], abs=1e-7)
    assert value(anchor_loss) == pytest.approx(2.4 / 3)
    assert value(anchor_loss, reduction="none") == pytest.approx([0.2, 2])


def test_they_agree_with_the_calls_on_rows(engine):
    z, z_ref = map(engine.put, make_tokens(4, 6, 8))
    rows, options = [z.flatten(0, 1), z_ref.flatten(0, 1)], {"backend": engine.backend}
    ids = engine.put(torch.arange(24) // 6)
    torch.testing.assert_close(
        manifold_loss(z, z_ref, **options), 4 * manifold_loss(*rows, ids, **options)
    )
    torch.testing.assert_close(
        anchor_loss(z, z_ref, **options),
        camels_loss(rows[0], *rows, lambda_man=0, lambda_orth=0, lambda_anchor=1, **options),
    )


@pytest.mark.parametrize("reduction", ["batch", "pairs", "none"])
@pytest.mark.parametrize("tasks", [None, 3])
@pytest.mark.parametrize(
    ("rows", "width", "ref_width"), [(9, 8, 8), (9, 4, 19), (90, 7, 3), (4, 0, 3), (140, 20, 900)]
)
def test_rows_of_any_two_widths(engine, rows, width, ref_width, tasks, reduction):
    z, z_ref = (t[0] for t in make_tokens(1, rows, width, ref_width))
    ids = {} if tasks is None else {"task_ids": (torch.arange(rows) % tasks).to(torch.uint16)}
    check(engine, manifold_loss, z, z_ref, reduction=reduction, **ids)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("call", ["manifold", "teacher", "anchor", "standardised"])
def test_a_masked_token_counts_for_nothing_whatever_it_holds(engine, call, value):
    z, z_ref = make_tokens(3, 10, 6, 9 if call == "teacher" else 6)
    function = manifold_loss if call in ("manifold", "teacher") else anchor_loss
    options = {"mask": make_mask(z)} | (make_standardising(z) if call == "standardised" else {})
    clean = check(engine, function, z, z_ref, **options)
    z[~options["mask"]] = z_ref[~options["mask"]] = value
    identical(evaluate(engine, function, z, z_ref, **options), clean)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16, torch.float32], ids=str)
@both_terms
def test_a_mask_of_zeros_and_ones(engine, function, dtype):
    z, z_ref = make_tokens(3, 5, 4)
    mask = make_mask(z)
    expected = evaluate(engine, function, z, z_ref, mask=mask)
    identical(evaluate(engine, function, z, z_ref, mask=mask.to(dtype)), expected)


def test_the_mask_may_come_third(engine):
    z, z_ref = make_tokens(3, 5, 4)
    z, z_ref, mask = map(engine.put, (z, z_ref, make_mask(z).long()))
    expected = manifold_loss(z, z_ref, mask=mask, backend=engine.backend)
    identical(manifold_loss(z, z_ref, mask, backend=engine.backend), expected)
    identical(ManifoldLoss(backend=engine.backend)(z, z_ref, mask), expected)


@both_terms
def test_a_sample_with_no_tokens(engine, function):
    z, z_ref = make_tokens(3, 5, 4)
    mask = torch.tensor([True, False, True])[:, None].expand(3, 5)
    assert check(engine, function, z, z_ref, mask=mask, reduction="none")[0][1] == 0
    loss, _ = check(engine, function, z, z_ref, mask=mask)
    oracle.assert_loss(loss, expect(function, z[::2], z_ref[::2])[0])
    loss, gradient = evaluate(engine, function, z, z_ref, mask=torch.zeros(3, 5))
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0), (0, 2000, 4), (0, 4)], ids=str)
@both_terms
def test_an_empty_input_gives_zero_with_a_working_backward(engine, function, shape):
    z = torch.ones(shape)
    identical(evaluate(engine, function, z, z), (torch.tensor(0.0), torch.zeros(shape)))
    each = evaluate(engine, function, z, z, reduction="none")
    identical(each, (torch.zeros(shape[0]), torch.zeros(shape)))


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("spoiled", [0, 1])
@both_terms
def test_a_token_that_is_not_finite_gives_nan(engine, function, spoiled, value):
    inputs, mask = make_tokens(3, 5, 4), torch.arange(5).expand(3, 5) < 4
    inputs[spoiled][1, 2, 3] = value
    loss, gradient = evaluate(engine, function, *inputs, mask=mask)
    assert loss.isnan()
    assert gradient[mask].isnan().all()
    assert not gradient[~mask].any()
    each, gradient = evaluate(engine, function, *inputs, mask=mask, reduction="none")
    assert each.isnan().tolist() == gradient.isnan().any((1, 2)).tolist() == [False, True, False]


def test_a_lone_nan_shows_though_it_has_no_pair(engine):
    z = torch.full((1, 1, 3), math.nan)
    assert evaluate(engine, manifold_loss, z, z, reduction="pairs")[0].isnan()


def test_a_scale_of_zero_gives_nan(engine):
    z, z_ref = make_tokens(2, 3, 4)
    assert evaluate(engine, anchor_loss, z, z_ref, scale=torch.arange(4.0))[0].isnan()


def test_a_token_at_the_center_is_a_row_of_zeros(engine):
    z, z_ref = make_tokens(2, 3, 4)
    options = make_standardising(z)
    z[0, 0] = z_ref[1, 1] = options["center"]
    assert not check(engine, anchor_loss, z, z_ref, **options)[1][0, 0].any()


@pytest.mark.parametrize("standardised", [False, True])
def test_tokens_that_have_not_moved_give_exactly_zero(engine, standardised):
    z, _ = make_tokens(2, 20, 33)
    calls = [(manifold_loss, {}), (anchor_loss, make_standardising(z) if standardised else {})]
    for function, options in calls:
        identical(evaluate(engine, function, z, z, **options), (torch.tensor(0.0), 0 * z))


@pytest.mark.parametrize("call", ["manifold", "anchor", "scaled"])
def test_tokens_whose_squares_leave_the_range(engine, call):
    z, z_ref = make_tokens(2, 6, 8)
    function = manifold_loss if call == "manifold" else anchor_loss
    options = {"scale": make_standardising(z)["scale"]} if call == "scaled" else {}
    lengths = 2.0 ** (100 * (torch.arange(6.0)[:, None] % 3 - 1))
    check(engine, function, z * lengths, z_ref * lengths.flip(0), **options)


LAYOUTS = {
    "tokens first": lambda z: z.transpose(0, 1).contiguous().transpose(0, 1),
    "channels first": lambda z: z.mT.contiguous().mT,
    "without the class token": lambda z: torch.cat([z[:, :1], z], dim=1)[:, 1:],
    "every other value": lambda z: z.repeat_interleave(2, dim=-1)[..., 1::2],
    "off the alignment": lambda z: torch.cat([z[..., :1], z], dim=-1)[..., 1:],
    "one sample expanded": lambda z: z[:1].expand_as(z),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(engine, layout, dtype):
    z, z_ref, teacher = (*make_tokens(3, 7, 16, dtype=dtype), make_tokens(3, 7, 20)[0])
    z, z_ref, teacher, mask = map(LAYOUTS[layout], (z, z_ref, teacher, make_mask(z)))
    columns = {k: v.repeat_interleave(2)[::2] for k, v in make_standardising(z).items()}
    check(engine, manifold_loss, z, z_ref, mask=mask)
    check(engine, manifold_loss, z, teacher, mask=mask)
    check(engine, anchor_loss, z, z_ref, mask=mask, **columns)


@both_terms
def test_offsets_beyond_32_bits(engine, function):
    z, z_ref = make_tokens(3, 2, 8, dtype=torch.float16)
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=engine.device)
    far_apart = storage.as_strided(z.shape, (2**30 + 8, 8, 1)).copy_(z)
    loss = function(far_apart, engine.put(z_ref), backend=engine.backend)
    oracle.assert_loss(loss, expect(function, z, z_ref)[0])


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("stored", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_any_two_types(engine, dtype, stored):
    z, z_ref = make_tokens(2, 9, 20, dtype=torch.float64)
    z, z_ref = z.to(dtype), z_ref.to(stored)
    check(engine, manifold_loss, z, z_ref)
    check(engine, manifold_loss, z, z_ref[..., :11])
    check(
        engine, anchor_loss, z, z_ref, **{k: v.to(stored) for k, v in make_standardising(z).items()}
    )


@pytest.mark.parametrize("drift", [1e-2, 1e-3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@both_terms
def test_tokens_that_have_barely_moved(engine, function, dtype, drift):
    z, z_ref = make_tokens(2, 24, 48, drift=drift, dtype=dtype)
    loss, gradient = evaluate(engine, function, z, z_ref)
    expected, wanted = expect(function, z, z_ref)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3, abs=0)
    assert (gradient - wanted).norm() < (3e-3 if dtype == torch.bfloat16 else 5e-4) * wanted.norm()


def test_inputs_are_never_written_to(engine):
    z, z_ref = make_tokens(2, 5, 16)
    before = [z, z_ref, make_mask(z), *make_standardising(z).values()]
    z, z_ref, mask, center, scale = after = [engine.put(t) for t in before]
    options = {"mask": mask, "backend": engine.backend}
    loss = manifold_loss(z.requires_grad_(), z_ref, **options)
    (loss + anchor_loss(z, z_ref, center=center, scale=scale, **options)).backward()
    identical([t.detach().cpu() for t in after], before)


def test_the_modules_are_their_functions(engine):
    z, z_ref = make_tokens(3, 5, 4)
    columns = make_standardising(z)
    z, z_ref, mask = map(engine.put, (z, z_ref, make_mask(z)))
    options = {"reduction": "none", "backend": engine.backend}
    anchor = AnchorLoss(**columns, **options).to(engine.device)
    assert list(anchor.state_dict()) == ["center", "scale"]
    assert not list(anchor.parameters())
    columns = {name: engine.put(values) for name, values in columns.items()}
    identical(anchor(z, z_ref, mask=mask), anchor_loss(z, z_ref, mask=mask, **columns, **options))
    expected = manifold_loss(z, z_ref, mask=mask, **options)
    identical(ManifoldLoss(**options)(z, z_ref, mask=mask), expected)
