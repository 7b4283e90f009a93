"""The head's kernel, and the two ways in which it solves."""

import pytest
import torch

from camels_ext.head import RidgeHead, _products, _sums
from camels_ext.head._grams import ThinGram
from support.engines import CPU_FLAGS, open_engine


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.fixture(params=["torch", *(pytest.param(n, marks=pytest.mark.native) for n in CPU_FLAGS)])
def products(request, monkeypatch):
    """Any processor can run the kernel. It is only slower on some."""
    is_own = request.param != "torch"
    monkeypatch.setattr(_products, "has_kernel", lambda _: is_own)
    with open_engine(request.param if is_own else "reference"):
        yield


@pytest.mark.parametrize(("rows", "width"), [(0, 5), (1, 1), (130, 37), (1100, 193), (9, 800)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_only_the_upper_triangle_is_added_to(products, rows, width, is_transposed):
    x, weights, around = normal(rows, 2 * width)[:, ::2], normal(rows), normal(width + 2, width + 3)
    expected = around.clone()
    upper, wanted = (each[1:-1, 2:-1] for each in (around, expected))
    upper, wanted = (upper.T, wanted.T) if is_transposed else (upper, wanted)
    wanted += ((x.T * weights) @ x).triu()
    _products.add_gram(upper, x, weights)
    torch.testing.assert_close(around, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("shape", [(3, 0, 4), (0, 3, 4), (200, 600, 45), (7, 5, 400)])
def test_a_product(products, shape):
    left, right = normal(*shape[:2]), normal(shape[2], shape[1]).T
    torch.testing.assert_close(_products.product(left, right), left @ right, rtol=0, atol=1e-11)


def test_a_factor_and_a_matrix_that_has_none(products):
    x = normal(500, 900)
    gram = _products.mirrored((x.T @ x).triu())
    upper = _products.cholesky(gram, 0.5)
    assert torch.equal(upper, upper.triu())
    torch.testing.assert_close(upper.T @ upper, x.T @ x + torch.eye(900) / 2, rtol=0, atol=1e-10)
    assert _products.cholesky(gram, -1e-3) is None


@pytest.mark.native
def test_threads_change_no_bit_and_a_direct_call_stays_in_bounds():
    add, x, found = torch.ops.camels_ext.add_products, normal(300, 500), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        add(out := x.new_zeros(500, 500), x, x, None, True)
        found.append(out)
    assert torch.equal(*found)
    for wrong in [(x[1:], x, None), (x[:, 1:], x, None), (x, x.float(), None), (x, x, x[1:, 0])]:
        with pytest.raises(RuntimeError, match="must"):
            add(out, *wrong, True)


@pytest.mark.parametrize("target", ["classes", "tags", "numbers"])
@pytest.mark.parametrize("parts", [(), (10, 6)])
def test_a_few_rows_solve_as_their_sums_do(monkeypatch, target, parts):
    z, weights = torch.randn(300, 16), torch.rand(300) + 0.5
    y = {"classes": z[:, :5].argmax(dim=1), "tags": z[:, :3] > 0, "numbers": z[:, 0] ** 2}[target]

    def fitted():
        head = RidgeHead(16, target=target, parts=parts, random_features=1000)
        for rows in torch.arange(300).split(120):
            head.fade(0.9)
            head.update(z[rows], y[rows], weights=weights[rows])
        is_thin = isinstance(head._sums.both_grams()[0], ThinGram)
        head.solve(quick=True)
        return head, is_thin

    thin, is_thin = fitted()
    monkeypatch.setattr(_sums, "_MOST_THIN", 0)
    dense, is_thin_too = fitted()
    assert is_thin > is_thin_too
    assert thin.regularization == pytest.approx(dense.regularization)
    torch.testing.assert_close(thin(z + 1), dense(z + 1), rtol=1e-4, atol=1e-4)
    assert (thin._sums._deferred, thin._fit.inverse) == ([], None)  # which would hold the rows
